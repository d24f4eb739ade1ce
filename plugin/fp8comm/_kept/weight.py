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
from fp8comm._kept.read_only import ReadOnly
from fp8comm._ops.library import define
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor, wrap

aten = torch.ops.aten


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


class KeptWeight(ReadOnly):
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
        if func is not F.linear:
            return ReadOnly.__torch_function__(func, types, args, kwargs)
        with subclasses.without_torch_function():
            return _linear(*args, **kwargs or {})

    def decoded(self) -> torch.Tensor:
        arguments = self.codes, self.scale, self.scaling, self.dtype, self.group
        wide: torch.Tensor = _DECODE(*arguments)
        return wide.mT if self.is_transposed else wide

    def undecoded_view(self, func: object, *arguments: Any) -> KeptWeight | None:  # noqa: ANN401
        codes, scale, is_transposed = self.codes, self.scale, self.is_transposed
        shape, dims = list(self.shape), self.dim()
        if func is aten.t.default or (
            func is aten.transpose.int and {dim % dims for dim in arguments} == {dims - 2, dims - 1}
        ):
            is_transposed = not is_transposed
        elif func is aten.select.int and dims > 2 and arguments[0] % dims == 0:
            codes, scale = codes[arguments[1]], scale[arguments[1]] if scale.dim() else scale
        elif not (
            func in (aten.detach.default, aten.alias.default)
            or (func in (aten.view.default, aten.expand.default) and list(arguments[0]) == shape)
            or (func is aten.as_strided.default and arguments == (shape, list(self.stride()), 0))
        ):
            return None
        return KeptWeight(
            codes, scale, self.dtype, self.scaling, self.pow2, self.group, is_transposed
        )


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if isinstance(weight, KeptWeight):
        return linear(input, weight, bias)
    return F.linear(input, weight, bias)


def scaled(weight: torch.Tensor) -> ScaledTensor:
    """The codes and scales behind a weight that `keep_fp8` kept. It copies nothing.

    They are valid while the unit is unsharded. So an autograd.Function saves the weight, and calls
    this again in backward. Of a DTensor it gives this rank's part.

    A weight that is not in FP8, as within exact(), is a ValueError. A write to a kept weight or to
    a view of it, and its data_ptr(), raise a RuntimeError.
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
