from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._arguments import as_lengths
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import needs_gradient
from fp8comm._ops.operands import (
    Destination,
    Source,
    call_move,
    define_move,
    destination_for,
    result_dtype,
    source_of,
)
from fp8comm._ops.work import Work, work_of_operator
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor


def _whole_shape(shard: torch.Size, dim: int, lengths: list[int], ranks: int) -> list[int]:
    shape = list(shard)
    if not isinstance(dim, int):
        raise TypeError(f"all_gather: dim is {dim!r}; it takes an int")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"all_gather: dim is {dim}, but x has {len(shape)} dimensions")
    shape[dim] = sum(lengths) if lengths else shape[dim] * ranks
    return shape


def _launch(
    source: Source,
    whole: Destination,
    dim: int,
    lengths: list[int],
    overflows: bool,
    group: dist.ProcessGroup,
    async_op: bool,
) -> _C.Work:
    return _groups.communicator(group).all_gather(
        whole.operand, source.operand, whole.round_trip, dim, lengths, overflows, async_op
    )


ALL_GATHER, _KEEP_FP8 = define_move(
    "all_gather", "int dim, SymInt[] sizes, bool overflows", _launch
)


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
    The backward is a reduce_scatter with the same recipe.

    A ScaledTensor can be kept in FP8 only if no boundary between ranks cuts a scale group.

    sizes: every rank's length along `dim`, where they differ. Any may be zero.
    out_dtype: by default x's, or bf16 for a ScaledTensor.
    keep_fp8: return a ScaledTensor, which has no backward.
    async_op: return (result, work), and on CUDA run on a side stream. Until work.wait(), neither
        read the result nor write to `x`. Either may be dropped at any time. A call that is
        compiled or needs a gradient stays on the current stream.
    """
    source = source_of("all_gather", x, recipe)
    group = _groups.resolve("all_gather", group)
    lengths = as_lengths("all_gather: sizes", sizes, group.size())
    shape = _whole_shape(source.data.shape, dim, lengths, group.size())
    dtype = result_dtype("all_gather", source, out_dtype, keep_fp8)
    if is_traced() or needs_gradient(source.data):
        result = call_move(
            ALL_GATHER, _KEEP_FP8, source, shape, dtype, dim, lengths, False, group.group_name
        )
        return (result, work_of_operator(source.data)) if async_op else result
    whole = destination_for(source, shape, dtype)
    work = _launch(source, whole, dim, lengths, False, group, async_op)
    return (whole.result, Work(work)) if async_op else whole.result
