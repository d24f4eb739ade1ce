"""Keeps the copies of a weight equal among tensor-parallel peers.

Each peer has a data-parallel group of its own, and nothing compares their copies later. So those
groups must round alike, which takes three things:
- They quantize the same tensors. So they ask the same least saving, and all plan with the shapes of
  the largest parts.
- They lie alike over nodes, since a reduction on two levels rounds each node's sum. If they do not,
  PyTorch reduces the gradients.
- They draw the same random numbers, for which see _gradient_rng.py.
"""

import os
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm._compat.parts import Part
from fp8comm._compat.process_groups import global_ranks
from fp8comm._compat.tracing import disable_dispatch_modes
from fp8comm._compress import paused
from fp8comm._routing import Terms

_UNLIKE_NODES = (
    "tensor-parallel peers may lie differently over nodes, and would then round their copies of a "
    "weight differently; FP8COMM_RANKS_PER_NODE=1 makes all sum alike, on one level"
)


def peers_of(parts: Iterable[Part]) -> tuple[dist.ProcessGroup, ...]:
    """Each group once, and in the same order on all ranks."""
    return tuple(dict.fromkeys(group for part in parts for group in part.peers))


def _layout(group: dist.ProcessGroup) -> tuple[int, ...]:
    """The number of each rank's node, or nothing if the group's reductions have one level."""
    if group.size() <= 2:
        return ()
    numbers: dict[int, int] = {}
    nodes = _groups.communicator(group).nodes()
    layout = tuple(numbers.setdefault(node, len(numbers)) for node in nodes)
    return layout if 1 < len(numbers) < len(layout) else ()


def _maxima(
    values: list[int], peers: Sequence[dist.ProcessGroup], device: torch.device
) -> list[int]:
    tensor = torch.tensor(values, device=device)
    for group in peers:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def stride_of(group: dist.ProcessGroup) -> int:
    """The distance between its ranks, and so the most peers that it has room for."""
    ranks = global_ranks(group)
    return (max(ranks) - min(ranks)) // (len(ranks) - 1) if len(ranks) > 1 else 1


def _may_straddle_nodes(stride: int) -> bool:
    """Whether a node's end may fall among so many neighbours. All ranks find the same."""
    if "FP8COMM_RANKS_PER_NODE" in os.environ:
        return False
    on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count() or 1)
    return dist.get_world_size() > on_a_node and on_a_node % stride > 0 and stride % on_a_node > 0


def agreed_terms(
    group: dist.ProcessGroup,
    device: torch.device,
    least_saving: int,
    peers: Sequence[dist.ProcessGroup],
    *,
    reduces: bool,
    stride: int,
) -> Terms:
    """Those of a data-parallel group that holds copies. Collective in it, and among `peers`.

    Peers run the same forward, so unlike other ranks they are sure to make this call too.

    reduces: whether gradients are to be quantized.
    stride: the room for peers that no DTensor tells of, which cannot be asked.
    """
    if group.size() == 1 or device.type == "meta" or not (peers or stride > 1):
        return Terms(least_saving)
    if not peers and _may_straddle_nodes(stride):
        # Their links may differ too. Two ranks sum alike wherever they are.
        return Terms(0, _UNLIKE_NODES if reduces and group.size() > 2 else "")
    # The ranks need real tensors, also in a dry run under FakeTensorMode.
    with disable_dispatch_modes(), paused():
        layout = _layout(group) if reduces else ()
        if peers:
            key = hash(layout) // 2
            least_saving, highest, negated = _maxima([least_saving, key, -key], peers, device)
            is_alike = highest == -negated
        else:
            # Unequal nodes suggest that the launcher's count of ranks on a node is missing.
            is_alike = len(set(map(layout.count, set(layout)))) <= 1
    return Terms(least_saving, "" if is_alike else _UNLIKE_NODES)
