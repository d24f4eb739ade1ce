"""The inputs and outputs of all_gather, all_to_all and broadcast, and their operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fp8comm import _C
from fp8comm._arguments import WIDE, check_plain, check_tensor, check_wide
from fp8comm._compat.process_groups import group_named
from fp8comm._ops.library import Operator, define, needs_gradient
from fp8comm._ops.outputs import empty
from fp8comm._recipe import Recipe, as_recipe, name_of, native, recipe_named
from fp8comm._scaled_tensor import Parts, ScaledTensor, allocate, check_parts, wrap

Operand = torch.Tensor | Parts
Result = torch.Tensor | ScaledTensor


class Source(NamedTuple):
    # The values, or a ScaledTensor's codes.
    data: torch.Tensor
    scale: torch.Tensor | None
    # None for bytes without scales.
    recipe: Recipe | None

    @property
    def operand(self) -> Operand:
        if self.recipe is None:
            return _with_known_dtype(self.data)
        return self.data if self.scale is None else (self.data, self.scale, native(self.recipe))

    @property
    def round_trip(self) -> _C.Recipe | None:
        """The recipe to quantize it with, if it is wide and is to arrive as a plain tensor."""
        return None if self.recipe is None or self.scale is not None else native(self.recipe)


class Destination(NamedTuple):
    result: Result
    operand: Operand
    round_trip: _C.Recipe | None


def _with_known_dtype(x: torch.Tensor) -> torch.Tensor:
    # Floats keep their dtype, so that FP8COMM_CHECK can tell two formats apart.
    return x if x.dtype.is_floating_point else x.view(torch.uint8)


def source_of(operation: str, x: Result, recipe: Recipe | str) -> Source:
    recipe = as_recipe(operation, recipe)
    if isinstance(x, ScaledTensor):
        check_parts(operation, x)
        return Source(x.data, x.scale, x.recipe)
    check_plain(f"{operation}: x", x)
    if x.dtype in WIDE:
        return Source(x, None, recipe)
    if x.dtype.itemsize > 1:
        check_wide(f"{operation}: the dtype of x", x.dtype)
    check_tensor(f"{operation}: x", x)
    return Source(x, None, None)


def source_named(data: torch.Tensor, scale: torch.Tensor | None, recipe: str | None) -> Source:
    """Makes a Source of an operator's first three arguments."""
    return Source(data, scale, None if recipe is None else recipe_named(recipe))


def result_dtype(
    operation: str, source: Source, out_dtype: torch.dtype | None, keep_fp8: bool
) -> torch.dtype | None:
    """None if the result is a ScaledTensor."""
    data = source.data
    if keep_fp8 and out_dtype is not None:
        raise ValueError(f"{operation}: out_dtype is {out_dtype}; with keep_fp8 it takes None")
    if source.recipe is None:
        if keep_fp8 or out_dtype not in (None, data.dtype):
            raise ValueError(
                f"{operation}: x is {data.dtype} without scales, and so takes neither keep_fp8 "
                "nor another out_dtype; pass a ScaledTensor"
            )
        return data.dtype
    if keep_fp8:
        if needs_gradient(data):
            raise ValueError(
                f"{operation}: x requires grad, but keep_fp8 gives a ScaledTensor, which has no "
                "backward; leave out keep_fp8, or detach() x"
            )
        return None
    if out_dtype is None:
        return data.dtype if source.scale is None else torch.bfloat16
    check_wide(f"{operation}: out_dtype", out_dtype)
    return out_dtype


def destination_for(source: Source, shape: Sequence[int], dtype: torch.dtype | None) -> Destination:
    if dtype is None:
        assert source.recipe is not None
        scaled = allocate(source.data, shape, source.recipe)
        return Destination(scaled, (scaled.data, scaled.scale, native(source.recipe)), None)
    result = empty(source.data, shape, dtype)
    return Destination(result, _with_known_dtype(result), source.round_trip)


def _operate(
    launch: Callable[..., object] | None,
    x: torch.Tensor,
    scale: torch.Tensor | None,
    recipe: str | None,
    shape: list[int],
    dtype: torch.dtype | None,
    *others: Any,  # noqa: ANN401
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    source = source_named(x, scale, recipe)
    destination = destination_for(source, shape, dtype)
    if launch is not None:
        launch(source, destination, *others[:-1], group_named(others[-1]), False)
    result = destination.result
    return (result.data, result.scale) if isinstance(result, ScaledTensor) else result


def define_move(name: str, others: str, launch: Callable[..., object]) -> tuple[Operator, Operator]:
    """An operator that returns a tensor, and one that takes no dtype and returns codes and scales.

    `launch` takes a Source, a Destination, the `others`, a group and async_op.
    """
    common = "Tensor x, Tensor? scale, str? recipe, SymInt[] shape, ScalarType? dtype"
    arguments = f"({common}, {others}, str group)"
    kernel, fake = partial(_operate, launch), partial(_operate, None)
    return (
        define(f"{name}{arguments} -> Tensor", kernel, fake, ordered=True),
        define(f"{name}_keep_fp8{arguments} -> (Tensor, Tensor)", kernel, fake, ordered=True),
    )


def call_move(
    plain: Operator,
    keep_fp8: Operator,
    source: Source,
    shape: list[int],
    dtype: torch.dtype | None,
    *others: object,
) -> Result:
    recipe = source.recipe
    arguments = (source.data, source.scale, name_of(recipe), shape, dtype, *others)
    if dtype is not None:
        result: torch.Tensor = plain(*arguments)
        return result
    assert recipe is not None
    data, scale = keep_fp8(*arguments)
    return wrap(data, scale, recipe)
