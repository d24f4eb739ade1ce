"""Tensors that stand for decoded values. A write to one would be lost, so it is refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fp8comm._compat import subclasses

aten = torch.ops.aten

# These read only the shape, dtype and device of their first argument.
_FACTORIES = {
    aten.empty_like,
    aten.full_like,
    aten.ones_like,
    aten.zeros_like,
    aten.new_empty,
    aten.new_empty_strided,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
}
_SET_DATA = subclasses.data_descriptor.__set__


def _refuse_write(what: object) -> NoReturn:
    raise RuntimeError(
        f"keep_fp8: {what} would write to a weight that is unsharded in FP8; write to the "
        "sharded parameter, or do it within fp8comm.exact(model)"
    )


class ReadOnly(torch.Tensor):
    """An operator gets decoded() in its place."""

    def decoded(self) -> torch.Tensor:
        raise NotImplementedError

    def undecoded_view(self, func: object, *arguments: Any) -> ReadOnly | None:  # noqa: ANN401
        """The view that `func` takes, if it needs no decoding."""
        return None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        if func is torch.Tensor.data_ptr:
            raise RuntimeError(
                "keep_fp8: a weight that is unsharded in FP8 has no wide memory to point at; give "
                "the kernel fp8comm.fsdp.scaled(weight) or weight.clone(), or keep other weights"
            )
        if func == _SET_DATA:
            _refuse_write("setting .data")
        with subclasses.without_torch_function():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,  # noqa: ANN401
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            # A view shares its base's version counter, which an inference tensor cannot.
            with torch.inference_mode(False), torch.no_grad():
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


class DecodedView(ReadOnly):
    """A view of a weight that had to be decoded for it, such as a slice."""

    wide: torch.Tensor

    @staticmethod
    def __new__(cls: type[DecodedView], wide: torch.Tensor) -> DecodedView:
        self = subclasses.make_wrapper(
            cls,
            wide.shape,
            wide.stride(),
            wide.storage_offset(),
            dtype=wide.dtype,
            device=wide.device,
        )
        self.wide = wide
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedView({self.wide})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wide"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], *_: object) -> DecodedView:
        return DecodedView(parts["wide"])

    def decoded(self) -> torch.Tensor:
        return self.wide


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
    if func.is_view:
        if (view := args[0].undecoded_view(func, *args[1:])) is not None:
            return view
        # In inference mode those arrive whole that only may return a view, such as to().
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
    if func.overloadpacket in _FACTORIES:
        like, *others = args
        blank = torch.empty((), dtype=like.dtype, device=like.device).expand(like.shape)
        return func(blank, *others, **kwargs)
    if any(isinstance(x, ReadOnly) for x in subclasses.written_arguments(func, args, kwargs)):
        _refuse_write(func)
    args, kwargs = subclasses.tree_map_only(ReadOnly, lambda x: x.decoded(), (args, kwargs))
    result = func(*args, **kwargs)
    return subclasses.tree_map_only(torch.Tensor, DecodedView, result) if func.is_view else result
