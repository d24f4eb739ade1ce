"""The two ends of the collectives that move data, as the extension takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._outputs import empty
from fp8comm._recipe import Recipe, as_recipe, native
from fp8comm._scaled_tensor import Parts, ScaledTensor, allocate, strided_parts

Operand = torch.Tensor | Parts


class Source(NamedTuple):
    operand: Operand
    # The values, or a ScaledTensor's codes.
    data: torch.Tensor
    # None for bytes without scales.
    recipe: Recipe | None

    @property
    def round_trip(self) -> _C.Recipe | None:
        """What quantizes it for the wire, on its way to a plain tensor."""
        return None if self.recipe is None or self.data.itemsize == 1 else native(self.recipe)


class Destination(NamedTuple):
    result: torch.Tensor | ScaledTensor
    operand: Operand
    round_trip: _C.Recipe | None


def _nameable(x: torch.Tensor) -> torch.Tensor:
    # Floats keep their dtype, so that FP8COMM_CHECK can tell two formats apart.
    return x if x.dtype.is_floating_point else x.view(torch.uint8)


def source_of(operation: str, x: torch.Tensor | ScaledTensor, recipe: Recipe | str) -> Source:
    recipe = as_recipe(operation, recipe)
    if isinstance(x, ScaledTensor):
        return Source(strided_parts(operation, x), x.data, x.recipe)
    check_tensor(f"{operation}: x", x)
    if x.itemsize == 1:
        return Source(_nameable(x), x, None)
    check_wide(f"{operation}: the dtype of x", x.dtype)
    return Source(x, x, recipe)


def destination_for(
    operation: str,
    source: Source,
    shape: Sequence[int],
    out_dtype: torch.dtype | None,
    keep_fp8: bool,
) -> Destination:
    data = source.data
    if keep_fp8 and out_dtype is not None:
        raise ValueError(f"{operation}: out_dtype is {out_dtype}; with keep_fp8 it takes None")
    if source.recipe is None:
        if keep_fp8 or out_dtype not in (None, data.dtype):
            raise ValueError(
                f"{operation}: x is {data.dtype} without scales, and so takes neither keep_fp8 "
                "nor another out_dtype; pass a ScaledTensor"
            )
        result = empty(data, shape, data.dtype)
        return Destination(result, _nameable(result), None)
    if keep_fp8:
        return Destination(*allocate(data, shape, source.recipe), None)
    if out_dtype is None:
        out_dtype = torch.bfloat16 if data.itemsize == 1 else data.dtype
    check_wide(f"{operation}: out_dtype", out_dtype)
    result = empty(data, shape, out_dtype)
    return Destination(result, result, source.round_trip)
