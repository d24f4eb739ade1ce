from typing import Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from fp8comm import _C, _groups
from fp8comm._arguments import check_tensor
from fp8comm._compat.process_groups import group_named
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define
from fp8comm._ops.operands import Source, source_named, source_of
from fp8comm._ops.outputs import check_writable, empty_like, overwrite
from fp8comm._ops.work import Work, work_of_operator
from fp8comm._recipe import Recipe, name_of
from fp8comm._scaled_tensor import ScaledTensor

Filled = TypeVar("Filled", bound=torch.Tensor | ScaledTensor)


def _launch(source: Source, src: int, group: dist.ProcessGroup, async_op: bool) -> _C.Work:
    return _groups.communicator(group).broadcast(source.operand, source.round_trip, src, async_op)


def _kernel(
    parts: list[torch.Tensor], recipe: str | None, src: int, group: str
) -> list[torch.Tensor]:
    members = group_named(group)
    outputs = [empty_like(part) for part in parts]
    if members.rank() == src:
        outputs = list(map(overwrite, outputs, parts))
    scale = outputs[1] if len(outputs) == 2 else None
    _launch(source_named(outputs[0], scale, recipe), src, members, False)
    return outputs


# The parts are a tensor, or codes and scales.
_BROADCAST = define(
    "broadcast(Tensor[] parts, str? recipe, int src, str group) -> Tensor[]",
    _kernel,
    lambda parts, *_: [empty_like(part) for part in parts],
    ordered=True,
)


@overload
def broadcast(
    x: Filled,
    src: int,
    recipe: Recipe | str = ...,
    *,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[False] = ...,
) -> Filled: ...
@overload
def broadcast(
    x: Filled,
    src: int,
    recipe: Recipe | str = ...,
    *,
    group: dist.ProcessGroup | None = ...,
    async_op: Literal[True],
) -> tuple[Filled, Work]: ...
@overload
def broadcast(
    x: Filled,
    src: int,
    recipe: Recipe | str = ...,
    *,
    group: dist.ProcessGroup | None = ...,
    async_op: bool = ...,
) -> Filled | tuple[Filled, Work]: ...
def broadcast(
    x: Filled,
    src: int,
    recipe: Recipe | str = "block",
    *,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Filled | tuple[Filled, Work]:
    """Collective. Fills `x` in place with that of rank `src` of `group`, sent in FP8. Returns `x`.

    A wide `x` is quantized, and `src` keeps its own values. A ScaledTensor, or a tensor of a
    one-byte dtype, is sent as it is, whatever `recipe` says.

    async_op: return (x, work), and on CUDA run on a side stream. Leave `x` alone until work.wait().
    """
    source = source_of("broadcast", x, recipe)
    tensors = [x.data, x.scale] if isinstance(x, ScaledTensor) else [source.data]
    # On src too, so that ranks with the same arguments refuse together.
    for tensor in tensors:
        check_tensor("broadcast: x", tensor)
        check_writable("broadcast: x", tensor)
    group = _groups.resolve("broadcast", group)
    if not isinstance(src, int):
        raise TypeError(f"broadcast: src is {src!r}; it takes an int")
    if not 0 <= src < group.size():
        raise ValueError(
            f"broadcast: src is {src}; it takes a rank of group, 0 to {group.size() - 1}"
        )
    if is_traced():
        received = _BROADCAST(tensors, name_of(source.recipe), src, group.group_name)
        if src != group.rank():
            for tensor, values in zip(tensors, received, strict=True):
                overwrite(tensor, values)
        return (x, work_of_operator(source.data)) if async_op else x
    work = _launch(source, src, group, async_op)
    if src != group.rank():
        increment_version(tensors)
    return (x, Work(work)) if async_op else x
