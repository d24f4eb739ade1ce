from collections.abc import Sequence
from typing import Literal, overload

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._arguments import as_lengths, check_has_rows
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


def _launch(
    source: Source,
    output: Destination,
    incoming: list[int],
    outgoing: list[int],
    overflows: bool,
    group: dist.ProcessGroup,
    async_op: bool,
) -> _C.Work:
    return _groups.communicator(group).all_to_all(
        output.operand, source.operand, output.round_trip, incoming, outgoing, overflows, async_op
    )


ALL_TO_ALL, _KEEP_FP8 = define_move(
    "all_to_all", "SymInt[] incoming, SymInt[] outgoing, bool overflows", _launch
)


@overload
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: Literal[False] = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> torch.Tensor: ...
@overload
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    out_dtype: None = ...,
    keep_fp8: Literal[True],
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> ScaledTensor: ...
@overload
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: Literal[False] = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[torch.Tensor, Work]: ...
@overload
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    out_dtype: None = ...,
    keep_fp8: Literal[True],
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[ScaledTensor, Work]: ...
@overload
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = ...,
    *,
    output_split_sizes: Sequence[int] | None = ...,
    input_split_sizes: Sequence[int] | None = ...,
    out_dtype: torch.dtype | None = ...,
    keep_fp8: bool = ...,
    group: dist.ProcessGroup | None = ...,
    async_op: bool = ...,
) -> torch.Tensor | ScaledTensor | tuple[torch.Tensor | ScaledTensor, Work]: ...
def all_to_all(
    x: torch.Tensor | ScaledTensor,
    recipe: Recipe | str = "block",
    *,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    keep_fp8: bool = False,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> torch.Tensor | ScaledTensor | tuple[torch.Tensor | ScaledTensor, Work]:
    """Collective. Sends each rank a slice of `x` along dimension 0, in FP8, and joins those that
    arrive in rank order.

    Each slice of a wide `x`, this rank's own included, is quantized by itself. A ScaledTensor, or a
    tensor of a one-byte dtype, is sent as it is, whatever `recipe` says. The backward sends the
    gradient back with the same recipe.

    With keep_fp8 or a ScaledTensor, no slice may cut a scale group, except that an input scaled by
    "tensor" can always be decoded. Sizes are not exchanged, so uneven input_split_sizes need
    output_split_sizes.

    output_split_sizes, input_split_sizes: the length of the slice from each rank, and for each,
        where they differ. Any may be zero. All ranks give sizes, or none does.
    out_dtype, keep_fp8, async_op: as for all_gather.
    """
    source = source_of("all_to_all", x, recipe)
    check_has_rows("all_to_all: x", source.data)
    group = _groups.resolve("all_to_all", group)
    incoming = as_lengths("all_to_all: output_split_sizes", output_split_sizes, group.size())
    outgoing = as_lengths("all_to_all: input_split_sizes", input_split_sizes, group.size())
    shape = list(source.data.shape)
    if incoming:
        shape[0] = sum(incoming)
    elif any(length != outgoing[0] for length in outgoing):
        raise ValueError(
            f"all_to_all: output_split_sizes is None; with input_split_sizes of {outgoing} it "
            "takes the length of the slice from each rank"
        )
    dtype = result_dtype("all_to_all", source, out_dtype, keep_fp8)
    if is_traced() or needs_gradient(source.data):
        result = call_move(
            ALL_TO_ALL, _KEEP_FP8, source, shape, dtype, incoming, outgoing, False, group.group_name
        )
        return (result, work_of_operator(source.data)) if async_op else result
    output = destination_for(source, shape, dtype)
    work = _launch(source, output, incoming, outgoing, False, group, async_op)
    return (output.result, Work(work)) if async_op else output.result
