"""The backward of each differentiable collective: its transpose, with the forward's recipe.

A gradient that overflows its dtype must be Inf for a gradient scaler to see it, so the collectives
that move one are told not to saturate.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fp8comm._compat.process_groups import group_named
from fp8comm._ops.all_gather import ALL_GATHER
from fp8comm._ops.all_to_all import ALL_TO_ALL
from fp8comm._ops.library import differentiate
from fp8comm._ops.reductions import REDUCE_SCATTER
from fp8comm._recipe import recipe_named


def _of_all_gather(
    grad: torch.Tensor,
    shape: list[int],
    dtype: torch.dtype,
    _scale: None,
    recipe: str,
    _shape: list[int],
    _dtype: torch.dtype,
    dim: int,
    sizes: list[int],
    _overflows: bool,
    group: str,
) -> torch.Tensor:
    def scatter(x: torch.Tensor, mine: list[int], lengths: list[int]) -> torch.Tensor:
        result: torch.Tensor = REDUCE_SCATTER(x, recipe, mine, dtype, "sum", lengths, group)
        return result

    dim %= len(shape)
    grouped_dims = 2 if recipe_named(recipe).scaling == "tile" else 1
    if dim == 0 or dim < len(shape) - grouped_dims:
        mine = [shape[dim], *shape[:dim], *shape[dim + 1 :]]
        return scatter(grad.movedim(dim, 0), mine, sizes).movedim(0, dim)

    # Moving this dimension would change the scale groups, so the slices get a new one.
    if not sizes:
        slices = grad.unflatten(dim, (group_named(group).size(), shape[dim])).movedim(dim, 0)
        return scatter(slices, [1, *shape], [])[0]
    # max() would tie a traced graph to one order of the sizes.
    longer: Callable[..., Any] = torch.sym_max
    longest, inner = functools.reduce(longer, sizes), [0, 0] * (len(shape) - 1 - dim)
    slices = torch.stack(
        [F.pad(part, [*inner, 0, longest - part.shape[dim]]) for part in grad.split(sizes, dim)]
    )
    return scatter(slices, [1, *slices.shape[1:]], [])[0].narrow(dim, 0, shape[dim])


def _of_reduce_scatter(
    grad: torch.Tensor,
    shape: list[int],
    dtype: torch.dtype,
    recipe: str,
    _shape: list[int],
    _dtype: torch.dtype,
    op: str,
    sizes: list[int],
    group: str,
) -> torch.Tensor:
    if op == "avg":
        grad = grad / group_named(group).size()
    result: torch.Tensor = ALL_GATHER(grad, None, recipe, shape, dtype, 0, sizes, True, group)
    return result


def _of_all_to_all(
    grad: torch.Tensor,
    shape: list[int],
    dtype: torch.dtype,
    _scale: None,
    recipe: str,
    _shape: list[int],
    _dtype: torch.dtype,
    incoming: list[int],
    outgoing: list[int],
    _overflows: bool,
    group: str,
) -> torch.Tensor:
    result: torch.Tensor = ALL_TO_ALL(
        grad, None, recipe, shape, dtype, outgoing, incoming, True, group
    )
    return result


differentiate(ALL_GATHER, _of_all_gather)
differentiate(REDUCE_SCATTER, _of_reduce_scatter)
differentiate(ALL_TO_ALL, _of_all_to_all)
