"""A group's links, and how many bytes a collective must save on them before quantizing it pays.

That follows from which GPUs the ranks have and where they are, and never from a clock. So all ranks
decide alike, and so does every run on that machine.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm._compat.process_groups import runs_on_nccl
from fp8comm._compat.tracing import disable_dispatch_modes
from fp8comm._compress import paused

_MB = 10**6
# Beyond so many nodes, an all-reduce's message to each of them costs more than NCCL's tree does.
_FEW_NODES = 16
# No links ask more of a gather or a reduce-scatter.
NVLINK_SAVING = 25 * _MB


class Gpu(NamedTuple):
    node: int
    identity: int
    capability: tuple[int, int]

    @property
    def may_have_nvlink(self) -> bool:
        """Whether it is of the chips of V100, A100, H100 or B200, as L40S and the RTX are not."""
        return self.capability in ((7, 0), (8, 0), (9, 0)) or self.capability[0] == 10


def least_saving_among(gpus: Sequence[Gpu], all_reduces: bool) -> int:
    """The figures for NVLink are about where perf/emulator breaks even with bf16.

    Where a link may be slower, the fastest of its kind is assumed.
    """
    if len({gpu.identity for gpu in gpus}) < len(gpus):
        # Processes on one GPU take turns of milliseconds, in which a launch costs nothing.
        return 0
    nodes = len({gpu.node for gpu in gpus})
    uses_nvlink = nodes < len(gpus) and all(gpu.may_have_nvlink for gpu in gpus)
    if uses_nvlink and nodes == 1:
        # NCCL's all-reduce has the switch sum for it.
        return 120 * _MB if all_reduces else NVLINK_SAVING
    if all_reduces and nodes > _FEW_NODES:
        return nodes * (12 * _MB if uses_nvlink else _MB // 4)
    # What PCIe 5 or 400 Gb/s moves in the 20 microseconds of the casts' launches.
    return _MB


def _gpus_of(group: dist.ProcessGroup, device: torch.device) -> list[Gpu]:
    nodes = _groups.communicator(group).nodes()
    own = torch.cuda.get_device_properties(device)
    identity = int(str(own.uuid).replace("-", "")[-15:], 16)
    facts = torch.tensor([identity, own.major, own.minor], device=device)
    rows = [torch.empty_like(facts) for _ in nodes]
    dist.all_gather(rows, facts, group)
    named = zip(nodes, torch.stack(rows).tolist(), strict=True)
    return [Gpu(node, identity, (major, minor)) for node, (identity, major, minor) in named]


_least_savings: WeakKeyDictionary[dist.ProcessGroup, dict[bool, int]] = WeakKeyDictionary()


def least_saving(
    group: dist.ProcessGroup, device: torch.device, *, all_reduces: bool = False
) -> int:
    """In the bytes that a rank sends. Collective the first time, if the group runs on NCCL.

    Other backends pass through the host, where a call takes far longer than a launch.
    """
    if group.size() == 1 or not runs_on_nccl(group, device):
        return 0
    if group not in _least_savings:
        # The ranks need real tensors, also in a dry run under FakeTensorMode.
        with disable_dispatch_modes(), paused():
            gpus = _gpus_of(group, device)
        _least_savings[group] = {kind: least_saving_among(gpus, kind) for kind in (False, True)}
    return _least_savings[group][all_reduces]


def connect_links(group: dist.ProcessGroup, device: torch.device) -> None:
    """Collective. Has NCCL take its time and memory for reductions now, and not in a backward."""
    if runs_on_nccl(group, device):
        with disable_dispatch_modes():
            _groups.communicator(group).connect_links(device)
