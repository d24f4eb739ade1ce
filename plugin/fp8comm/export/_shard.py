"""Where a rank's part of a tensor lies, and the gathers that make the tensor whole."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm._arguments import check_plain
from fp8comm._compat.dtensor import unwrapped_local
from fp8comm._compat.placements import cuts_of


class Join(NamedTuple):
    """A gather along `dim`, whose result has `shape`."""

    group: dist.ProcessGroup
    dim: int
    shape: tuple[int, ...]
    # The length of each rank's part, but for the last ones, which may be shorter or empty.
    step: int


@dataclass(frozen=True)
class Shard:
    """A tensor that is not sharded is its own shard, and has no joins."""

    local: torch.Tensor
    # That of the whole tensor.
    shape: torch.Size
    # The place of its first element in the whole tensor.
    start: tuple[int, ...]
    # In the order in which they run.
    joins: list[Join]
    # Where it is quantized and sent from. An offloaded shard is kept elsewhere.
    device: torch.device
    # The groups of its mesh, with those that replicate it.
    groups: list[dist.ProcessGroup]

    def on_device(self) -> torch.Tensor:
        return self.local.to(self.device).contiguous()


def shard_of(what: str, tensor: torch.Tensor) -> Shard:
    """`what` names the operation and the tensor."""
    from torch.distributed.tensor import DTensor

    with torch.no_grad():
        local = unwrapped_local(tensor)
    check_plain(what, local)
    local, start = local.detach(), [0] * tensor.dim()
    if not isinstance(tensor, DTensor):
        return Shard(local, tensor.shape, tuple(start), [], local.device, [])

    mesh, shape = tensor.device_mesh, list(tensor.shape)
    if mesh.get_coordinate() is None:
        raise ValueError(f"{what} lies on a mesh that leaves out rank {dist.get_rank()}")
    joins: list[Join] = []
    for axis, dim in cuts_of(what, tensor):
        group = mesh.get_group(axis)
        step = -(-shape[dim] // group.size())
        joins.insert(0, Join(group, dim, tuple(shape), step))
        before = min(shape[dim], step * group.rank())
        start[dim] += before
        shape[dim] = min(step, shape[dim] - before)
    if shape != list(local.shape) and (local.numel() > 0 or 0 not in shape):
        raise ValueError(
            f"{what} has a shard of shape {list(local.shape)}, where its placements give {shape}"
        )
    device = local.device
    if device.type != mesh.device_type:
        index = torch.get_device_module(mesh.device_type).current_device()
        device = torch.device(mesh.device_type, index)
    groups = [group for group in mesh.get_all_groups() if group.size() > 1]
    return Shard(local.reshape(shape), tensor.shape, tuple(start), joins, device, groups)
