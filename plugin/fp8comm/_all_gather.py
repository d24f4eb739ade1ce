import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._recipe import Recipe, as_recipe, native
from fp8comm._scaled_tensor import Parts, ScaledTensor, allocate, parts
from fp8comm._work import Work


def _lengths(sizes: Sequence[int], ranks: int) -> list[int]:
    try:
        lengths = [operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"all_gather: sizes is {sizes!r}; it takes a list of ints") from None
    if len(lengths) != ranks or min(lengths) < 0:
        raise ValueError(
            f"all_gather: sizes is {lengths}; it takes {ranks} lengths, one a rank, of at least 0"
        )
    return lengths


def _whole_shape(shard: torch.Size, dim: int, lengths: list[int], ranks: int) -> list[int]:
    shape = list(shard)
    if not isinstance(dim, int):
        raise TypeError(f"all_gather: dim is {dim!r}; it takes an int")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"all_gather: dim is {dim}, but x has {len(shape)} dimensions")
    shape[dim] = sum(lengths) if lengths else shape[dim] * ranks
    return shape


@overload
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    dim: int = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: Literal[False] = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> torch.Tensor: ...
@overload
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    dim: int = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: None = ...,
    keep_fp8: Literal[True],
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> ScaledTensor: ...
@overload
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    dim: int = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: Literal[False] = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[torch.Tensor, Work]: ...
@overload
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    dim: int = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: None = ...,
    keep_fp8: Literal[True],
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[ScaledTensor, Work]: ...
@overload
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    dim: int = ...,
    sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: bool = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: bool = ...,
) -> torch.Tensor | ScaledTensor | tuple[torch.Tensor | ScaledTensor, Work]: ...
def all_gather(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = "block",
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    keep_fp8: bool = False,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> torch.Tensor | ScaledTensor | tuple[torch.Tensor | ScaledTensor, Work]:
    """Collective. Joins every rank's `x` along `dim`, sending it in FP8.

    A wide `x` is quantized, and the result equals the whole tensor quantized in one process. A
    ScaledTensor, or a tensor of a one-byte dtype, is sent as it is, whatever `recipe` says.

    sizes: every rank's length along `dim`, where they differ. Any may be zero.
    out_dtype: by default x's, or bf16 for a ScaledTensor.
    keep_fp8: return a ScaledTensor.
    async_op: return (result, work), and on CUDA run on a side stream. Until work.wait(), neither
        read the result nor write to `x`. Either may be dropped at any time.
    """
    recipe = as_recipe("all_gather", recipe)
    shard: torch.Tensor | Parts
    if isinstance(x, ScaledTensor):
        shard, recipe, data, dtype = parts("all_gather", x), x.recipe, x.data, torch.bfloat16
        as_bytes = False
    else:
        check_tensor("all_gather: x", x)
        data, dtype = x, x.dtype
        as_bytes = dtype.itemsize == 1
        if not as_bytes:
            check_wide("all_gather: the dtype of x", dtype)
        shard = (x.view(torch.uint8) if as_bytes else x).contiguous()
    if keep_fp8 and out_dtype is not None:
        raise ValueError(f"all_gather: out_dtype is {out_dtype}; with keep_fp8 it takes None")

    group = _groups.resolve("all_gather", group)
    ranks = group.size()
    lengths = [] if sizes is None else _lengths(sizes, ranks)
    shape = _whole_shape(data.shape, dim, lengths, ranks)

    result: torch.Tensor | ScaledTensor
    whole: torch.Tensor | Parts
    round_trip = None
    if as_bytes:
        if keep_fp8 or out_dtype not in (None, dtype):
            raise ValueError(
                f"all_gather: x is {dtype} without scales, and so takes neither keep_fp8 nor "
                "another out_dtype; pass a ScaledTensor"
            )
        whole = data.new_empty(shape, dtype=torch.uint8)
        result = whole.view(dtype)
    elif keep_fp8:
        result, whole = allocate(data, shape, recipe)
    else:
        if out_dtype is not None:
            check_wide("all_gather: out_dtype", out_dtype)
        result = whole = data.new_empty(shape, dtype=out_dtype or dtype)
        if data is x:
            round_trip = native(recipe)

    work = _groups.communicator(group).all_gather(whole, shard, round_trip, dim, lengths, async_op)
    return (result, Work(work, data.device)) if async_op else result
