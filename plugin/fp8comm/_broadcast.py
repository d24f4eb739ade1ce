from typing import Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

from fp8comm import _groups
from fp8comm._moves import source_of
from fp8comm._outputs import check_writable
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor
from fp8comm._work import Work

Filled = TypeVar("Filled", bound=torch.Tensor | ScaledTensor)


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
        check_writable("broadcast: x", tensor)
    group = _groups.resolve("broadcast", group)
    if not isinstance(src, int):
        raise TypeError(f"broadcast: src is {src!r}; it takes an int")
    if not 0 <= src < group.size():
        raise ValueError(
            f"broadcast: src is {src}; it takes a rank of group, 0 to {group.size() - 1}"
        )
    work = _groups.communicator(group).broadcast(source.operand, source.round_trip, src, async_op)
    if src != group.rank():
        increment_version(tensors)
    return (x, Work(work)) if async_op else x
