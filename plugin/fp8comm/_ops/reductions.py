from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from fp8comm import _C, _groups
from fp8comm._arguments import (
    WIDE,
    as_lengths,
    check_has_rows,
    check_plain,
    check_tensor,
    check_wide,
)
from fp8comm._compat.process_groups import group_named
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define, needs_gradient
from fp8comm._ops.outputs import check_writable, empty, empty_like, overwrite
from fp8comm._ops.work import Work, work_of_operator
from fp8comm._recipe import Recipe, as_recipe, name_of, native, recipe_named


def _wire_recipe(operation: str, x: torch.Tensor, recipe: Recipe | str, op: str) -> Recipe | None:
    """Checks what both reductions take. None for plain FP8, which travels as it is."""
    recipe = as_recipe(operation, recipe)
    check_plain(f"{operation}: x", x)
    wide = x.dtype in WIDE
    if not wide and not (x.dtype.itemsize == 1 and x.dtype.is_floating_point):
        raise TypeError(
            f"{operation}: the dtype of x is {x.dtype}; "
            f"it takes {', '.join(map(str, WIDE))} or an FP8 dtype"
        )
    if not isinstance(op, str):
        raise TypeError(f"{operation}: op is {op!r}; it takes a name, such as 'sum'")
    ops = ("sum", "avg") if wide else ("sum", "avg", "min", "max")
    if op not in ops:
        raise ValueError(f"{operation}: op is {op!r}; {x.dtype} takes one of {', '.join(ops)}")
    return recipe if wide else None


def _native(recipe: Recipe | str | None) -> _C.Recipe | None:
    """An operator gives the recipe by its name."""
    if recipe is None:
        return None
    return native(recipe_named(recipe) if isinstance(recipe, str) else recipe)


def _reduce_scatter_kernel(
    x: torch.Tensor,
    recipe: str | None,
    shape: list[int],
    dtype: torch.dtype,
    op: str,
    sizes: list[int],
    group: str,
) -> torch.Tensor:
    result = empty(x, shape, dtype)
    communicator = _groups.communicator(group_named(group))
    communicator.reduce_scatter(result, x, _native(recipe), op, sizes, False)
    return result


def _all_reduce_kernel(x: torch.Tensor, recipe: str | None, op: str, group: str) -> torch.Tensor:
    result = overwrite(empty_like(x), x)
    _groups.communicator(group_named(group)).all_reduce(result, _native(recipe), op, False)
    return result


REDUCE_SCATTER = define(
    "reduce_scatter(Tensor x, str? recipe, SymInt[] shape, ScalarType dtype, str op, "
    "SymInt[] sizes, str group) -> Tensor",
    _reduce_scatter_kernel,
    lambda x, recipe, shape, dtype, *_: empty(x, shape, dtype),
    ordered=True,
)
_ALL_REDUCE = define(
    "all_reduce(Tensor x, str? recipe, str op, str group) -> Tensor",
    _all_reduce_kernel,
    lambda x, *_: empty_like(x),
    ordered=True,
)


@overload
def reduce_scatter(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> torch.Tensor: ...
@overload
def reduce_scatter(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[torch.Tensor, Work]: ...
@overload
def reduce_scatter(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: bool = ...,
) -> torch.Tensor | tuple[torch.Tensor, Work]: ...
def reduce_scatter(
    x: torch.Tensor,
    recipe: Recipe | str = "block",
    *,
    op: str = "sum",
    sizes: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, Work]:
    """Collective. Returns this rank's slice, along dimension 0, of the sum of every rank's `x`.

    What crosses the wire is quantized, and the sum is taken in fp32. A plain FP8 `x` is sent as it
    is, whatever `recipe` says, and its result is rounded once. The backward is an all_gather with
    the same recipe.

    With "avg", the backward divides the gradient by the number of ranks.

    op: "sum" or "avg"; for plain FP8 also "min" or "max".
    sizes: the length of every rank's slice, where they differ. Any may be zero.
    out_dtype: by default x's.
    async_op: as for all_gather.
    """
    wire = _wire_recipe("reduce_scatter", x, recipe, op)
    if wire is None:
        check_tensor("reduce_scatter: x", x)
    check_has_rows("reduce_scatter: x", x)
    if out_dtype is None:
        out_dtype = x.dtype
    elif wire is not None:
        check_wide("reduce_scatter: out_dtype", out_dtype)
    elif out_dtype != x.dtype:
        raise ValueError(
            f"reduce_scatter: x is {x.dtype} without scales, and so takes no other out_dtype"
        )
    group = _groups.resolve("reduce_scatter", group)
    lengths = as_lengths("reduce_scatter: sizes", sizes, group.size())
    shape = [lengths[group.rank()] if lengths else x.shape[0] // group.size(), *x.shape[1:]]
    if is_traced() or needs_gradient(x):
        result: torch.Tensor = REDUCE_SCATTER(
            x, name_of(wire), shape, out_dtype, op, lengths, group.group_name
        )
        return (result, work_of_operator(x)) if async_op else result
    result = empty(x, shape, out_dtype)
    work = _groups.communicator(group).reduce_scatter(
        result, x, _native(wire), op, lengths, async_op
    )
    return (result, Work(work)) if async_op else result


@overload
def all_reduce(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> torch.Tensor: ...
@overload
def all_reduce(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[torch.Tensor, Work]: ...
@overload
def all_reduce(
    x: torch.Tensor,
    recipe: Recipe | str = ...,
    *,
    op: str = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: bool = ...,
) -> torch.Tensor | tuple[torch.Tensor, Work]: ...
def all_reduce(
    x: torch.Tensor,
    recipe: Recipe | str = "block",
    *,
    op: str = "sum",
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, Work]:
    """Collective. Replaces `x` with the sum of every rank's, and returns it.

    It is a reduce_scatter whose result is shared in FP8. Every rank ends with the same bits.

    op: "sum" or "avg"; for plain FP8 also "min" or "max".
    async_op: return (x, work), and on CUDA run on a side stream. Leave `x` alone until work.wait().
    """
    wire = _wire_recipe("all_reduce", x, recipe, op)
    check_tensor("all_reduce: x", x)
    check_writable("all_reduce: x", x)
    group = _groups.resolve("all_reduce", group)
    if is_traced():
        overwrite(x, _ALL_REDUCE(x, name_of(wire), op, group.group_name))
        return (x, work_of_operator(x)) if async_op else x
    work = _groups.communicator(group).all_reduce(x, _native(wire), op, async_op)
    increment_version(x)
    return (x, Work(work)) if async_op else x
