"""Lets a tensor-parallel nn.Linear multiply in FP8.

DTensor splits F.linear into matmuls before it looks at the local weight. So such a layer gets a
forward of its own, which calls F.linear on the local tensors.
"""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _rule(x: Placement, weight: Placement, last: int) -> tuple[Placement, ...]:
    """On one axis of the mesh: the placements of the output and of the two gradients.

    It is empty if the operands would first have to be redistributed. `last` is x's last dimension.
    """
    if x.is_replicate() and weight.is_replicate():
        return x, x, weight
    if x.is_replicate() and weight == Shard(0):
        return Shard(last), Partial(), weight
    if x in (Shard(last), Shard(-1)):
        return (Partial(), x, weight) if weight == Shard(1) else ()
    return (x, x, Partial()) if type(x) is Shard and weight == Replicate() else ()


def _forward(module: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    x, weight, bias = input, module.weight, module.bias
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor)):
        return F.linear(x, weight, bias)
    pairs = zip(x.placements, weight.placements, strict=False)
    rules = [_rule(*pair, x.dim() - 1) for pair in pairs]
    if x.device_mesh != weight.device_mesh or not all(rules):
        return F.linear(x, weight, bias)
    local = F.linear(
        x.to_local(grad_placements=[rule[1] for rule in rules]),
        weight.to_local(grad_placements=[rule[2] for rule in rules]),
    )
    # Shards may be uneven, so the whole shape cannot be told from the local one.
    whole = torch.empty((*x.shape[:-1], weight.shape[0]), device="meta")
    output = DTensor.from_local(
        local, x.device_mesh, [rule[0] for rule in rules], shape=whole.shape, stride=whole.stride()
    )
    return output if bias is None else output + bias.to(output.dtype)


def has_plain_forward(module: nn.Module) -> bool:
    """Whether calling it does what nn.Linear does."""
    return getattr(module.forward, "__func__", None) in (nn.Linear.forward, _forward)


def attach(module: nn.Module) -> None:
    if has_plain_forward(module):
        vars(module)["forward"] = MethodType(_forward, module)


def detach(module: nn.Module) -> None:
    if has_plain_forward(module):
        vars(module).pop("forward", None)
