"""The tensor that a module sees in place of a weight that keep_fp8 kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fp8comm import _groups
from fp8comm._compat import subclasses
from fp8comm._compat.dtensor import local_of
from fp8comm._compat.process_groups import group_named
from fp8comm._kept.linear import linear
from fp8comm._ops.library import define
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor, wrap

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


def _decode_and_count(
    codes: torch.Tensor,
    scale: torch.Tensor,
    scaling: str,
    dtype: torch.dtype,
    group: str,
) -> torch.Tensor:
    _groups.communicator(group_named(group)).count_fallbacks("decoded_on_use", 1)
    return wrap(codes, scale, Recipe(scaling)).dequantize(dtype)


# An operator, so that compiled code counts too.
_DECODE = define(
    "decode_weight(Tensor codes, Tensor scale, str scaling, ScalarType dtype, str group) -> Tensor",
    _decode_and_count,
    lambda codes, scale, scaling, dtype, group: codes.new_empty(codes.shape, dtype=dtype),
)


class KeptWeight(torch.Tensor):
    """E4m3 codes and their scales, with the shape and dtype of the wide weight.

    F.linear multiplies by the codes. A transpose, and one matrix of a stack, stay in FP8, so that
    autograd saves no wide copy. Any other operator gets the decoded values.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    scaling: str
    pow2: bool
    # The name of the process group that counts its decodings.
    group: str
    # Whether it is the codes' matrices transposed.
    is_transposed: bool

    @staticmethod
    def __new__(
        cls: type[KeptWeight],
        codes: torch.Tensor,
        scale: torch.Tensor,
        dtype: torch.dtype,
        scaling: str,
        pow2: bool,
        group: str,
        is_transposed: bool = False,
    ) -> KeptWeight:
        shape, strides = list(codes.shape), list(codes.stride())
        if is_transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        self = subclasses.make_wrapper(cls, shape, strides, dtype=dtype, device=codes.device)
        self.codes, self.scale, self.scaling, self.pow2 = codes, scale, scaling, pow2
        self.group, self.is_transposed = group, is_transposed
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"KeptWeight(shape={list(self.shape)}, dtype={self.dtype}, scaling={self.scaling})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        context = self.dtype, self.scaling, self.pow2, self.group, self.is_transposed
        return ["codes", "scale"], context

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, torch.Tensor], context: tuple[Any, ...], *_: object
    ) -> KeptWeight:
        return KeptWeight(parts["codes"], parts["scale"], *context)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        with subclasses.without_torch_function():
            return (_linear if func is F.linear else func)(*args, **kwargs or {})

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


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if isinstance(weight, KeptWeight):
        return linear(input, weight, bias)
    return F.linear(input, weight, bias)


def _view(func: Any, weight: KeptWeight, *arguments: Any) -> KeptWeight | None:  # noqa: ANN401
    """The view that `func` takes, if it can stay in FP8."""
    codes, scale, is_transposed = weight.codes, weight.scale, weight.is_transposed
    shape, dims = list(weight.shape), weight.dim()
    if func is aten.t.default or (
        func is aten.transpose.int and {dim % dims for dim in arguments} == {dims - 2, dims - 1}
    ):
        is_transposed = not is_transposed
    elif func is aten.select.int and dims > 2 and arguments[0] % dims == 0:
        codes, scale = codes[arguments[1]], scale[arguments[1]] if scale.dim() else scale
    elif not (
        func in (aten.detach.default, aten.alias.default)
        or (func in (aten.view.default, aten.expand.default) and list(arguments[0]) == shape)
        or (func is aten.as_strided.default and arguments == (shape, list(weight.stride()), 0))
    ):
        return None
    return KeptWeight(
        codes, scale, weight.dtype, weight.scaling, weight.pow2, weight.group, is_transposed
    )


def _decoded(weight: KeptWeight) -> torch.Tensor:
    arguments = weight.codes, weight.scale, weight.scaling, weight.dtype, weight.group
    wide: torch.Tensor = _DECODE(*arguments)
    return wide.mT if weight.is_transposed else wide


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
    if func.is_view and (view := _view(func, *args)) is not None:
        return view
    if func.overloadpacket in _FACTORIES:
        weight, *others = args
        blank = weight.codes.new_empty((), dtype=weight.dtype).expand(weight.shape)
        return func(blank, *others, **kwargs)
    if any(isinstance(x, KeptWeight) for x in subclasses.written_arguments(func, args, kwargs)):
        raise RuntimeError(
            f"keep_fp8: {func} would write to a weight that is unsharded in FP8; write to the "
            "sharded parameter, or do it within fp8comm.exact(model)"
        )
    args, kwargs = subclasses.tree_map_only(KeptWeight, _decoded, (args, kwargs))
    return func(*args, **kwargs)


def scaled(weight: torch.Tensor) -> ScaledTensor:
    """The codes and scales behind a weight that `keep_fp8` kept. It copies nothing.

    They are valid while the unit is unsharded. So an autograd.Function saves the weight, and calls
    this again in backward. Of a DTensor it gives this rank's part.
    """
    local = local_of(weight)
    if not isinstance(local, KeptWeight):
        raise ValueError(
            f"fsdp.scaled: weight, a {type(weight).__name__}, is not in FP8; it takes one that "
            "enable's keep_fp8 kept, while its unit is unsharded and outside fp8comm.exact"
        )
    if local.is_transposed:
        raise ValueError("fsdp.scaled: weight is transposed; pass it as its module holds it")
    return wrap(local.codes, local.scale, Recipe(local.scaling, pow2=local.pow2))
