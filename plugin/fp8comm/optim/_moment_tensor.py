"""The tensor that `optimizer.state` shows for a moment."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fp8comm._compat.subclasses import make_wrapper, tree_leaves, tree_map_only, written_arguments
from fp8comm.optim._moments import MOMENT, Moments, wide_dtype

# Takes the wide tensor, and gives a view of it.
_View = Callable[[torch.Tensor], torch.Tensor]


def _meta(moments: Moments, key: str) -> torch.Tensor:
    """Stands in for the wide tensor, to find where a view lies."""
    dtype = wide_dtype(key, moments.shape)
    return torch.empty_strided(moments.shape, moments.strides, dtype=dtype, device="meta")


class MomentTensor(torch.Tensor):
    """A moment, or a view of one. Operators read and write its values; a copy is a plain tensor."""

    _moments: Moments
    key: str
    _view: _View | None
    # Its moments, unless it is a view.
    whole: Moments | None

    @staticmethod
    @torch.inference_mode(False)
    def __new__(
        cls: type["MomentTensor"], moments: Moments, key: str, view: _View | None = None
    ) -> "MomentTensor":
        dtype = wide_dtype(key, moments.shape)
        if view is None:
            return make_wrapper(
                cls, moments.shape, moments.strides, dtype=dtype, device=moments.device
            )
        like = view(_meta(moments, key))
        place = like.shape, like.stride(), like.storage_offset()
        return make_wrapper(cls, *place, dtype=like.dtype, device=moments.device)

    def __init__(self, moments: Moments, key: str, view: _View | None = None) -> None:
        self.key, self._view = key, view
        self.attach(moments)

    def attach(self, moments: Moments) -> None:
        self._moments = moments
        self.whole = moments if self._view is None else None

    def _of(self, wide: torch.Tensor) -> torch.Tensor:
        return wide if self._view is None else self._view(wide)

    def _decoded(self) -> torch.Tensor:
        return self._of(self._moments.read(self.key))

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:  # noqa: ANN401
        moments, key, earlier = self._moments, self.key, self._view
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return MomentTensor(moments, key, earlier)

        def view(wide: torch.Tensor) -> Any:  # noqa: ANN401
            return func(wide if earlier is None else earlier(wide), *args, **kwargs)

        def part(index: int) -> MomentTensor:
            return MomentTensor(moments, key, lambda wide: view(wide)[index])

        result = view(_meta(moments, key))
        if isinstance(result, torch.Tensor):
            return MomentTensor(moments, key, view)
        return [part(index) for index in range(len(result))]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,  # noqa: ANN401
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(
                f"AdamW: {func} would reshape a moment in place; assign a new tensor to the state"
            )
        if func.is_view and isinstance(args[0], cls):
            # In inference mode, operators that only may give a view arrive whole, such as `to`.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return args[0]._viewed(func, args[1:], kwargs)

        written = [x for x in written_arguments(func, args, kwargs) if isinstance(x, cls)]
        for tensor in written:
            tensor._moments.widen()
        values = {id(x): x._decoded() for x in tree_leaves((args, kwargs)) if isinstance(x, cls)}
        args, kwargs = tree_map_only(cls, lambda x: values[id(x)], (args, kwargs))
        returned = {id(values[id(x)]): x for x in written}
        return tree_map_only(torch.Tensor, lambda x: returned.get(id(x), x), func(*args, **kwargs))

    # What follows does not go through an operator.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # As in `x.data = x.data.to(device)`. The object becomes a plain tensor.
        torch.utils.swap_tensors(self, values.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:  # noqa: ANN401
        return self._decoded().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MomentTensor({self._decoded()})"

    def tolist(self) -> Any:  # noqa: ANN401
        return self._decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:  # noqa: ANN401
        array = self._decoded().numpy(force=force)
        array.flags.writeable = False
        return array

    def share_memory_(self) -> NoReturn:
        raise NotImplementedError("AdamW: a moment cannot be shared between processes")

    # PyTorch's memory trackers count the tensors that __tensor_flatten__ names.

    @property
    def _held(self) -> torch.Tensor:
        return self._moments.held[self.key]

    @property
    def _scales(self) -> torch.Tensor | None:
        return self._moments.scales if self.key == MOMENT else None

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return (["_held"] if self._scales is None else ["_held", "_scales"]), None

    @staticmethod
    def __tensor_unflatten__(*_: object) -> NoReturn:
        raise NotImplementedError("AdamW: a moment cannot be traced; clone() it first")

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """Of a whole moment, the memory that it takes."""
        if self._view is not None:
            return self.numel() * self.itemsize
        return sum(getattr(self, name).nbytes for name in self.__tensor_flatten__()[0])
