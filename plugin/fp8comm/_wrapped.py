"""Finds the parts of a model that PyTorch's kinds of data parallelism have wrapped."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from fp8comm import _names
from fp8comm._compat.fsdp.group import Group, groups_of
from fp8comm.ddp._replica import Replica, replicas_of

_FSDP = "torch.distributed.fsdp"
FSDP1_ADVICE = (
    "FullyShardedDataParallel (FSDP1) has no hooks for fp8comm. Use fully_shard (FSDP2; in "
    'accelerate, fsdp_version: 2), or init_process_group("fp8") with backward inside '
    "fp8comm.compress(), which sends FSDP1's gradients in FP8"
)


@dataclass(frozen=True)
class Wrapped:
    paths: _names.Paths
    # Of fully_shard, and of the replicate() that is built on it.
    groups: list[Group]
    # Of DistributedDataParallel, and of the replicate() that is built on that.
    replicas: list[Replica]

    @staticmethod
    def find(model: nn.Module) -> Wrapped:
        paths = _names.module_paths(model)
        # Importing FSDP takes a second, which a user of DDP need not spend.
        return Wrapped(paths, groups_of(paths) if _FSDP in sys.modules else [], replicas_of(paths))

    @property
    def is_empty(self) -> bool:
        return not (self.groups or self.replicas)

    @property
    def has_fsdp1(self) -> bool:
        fsdp = sys.modules.get(_FSDP)
        return fsdp is not None and any(
            isinstance(module, fsdp.FullyShardedDataParallel) for module in self.paths
        )

    def fsdp_names(self) -> list[str]:
        holders = (h for group in self.groups for p in group.parameters for h in p.holders)
        return [_names.join(path, name) for m, name in holders for path in self.paths.get(m, ())]

    def ddp_names(self) -> list[str]:
        candidates = (c for replica in self.replicas for c in replica.candidates.values())
        return [name for candidate in candidates for name in candidate.names(self.paths)]

    def names(self) -> list[str]:
        """Every name of every wrapped parameter."""
        return self.fsdp_names() + self.ddp_names()

    def spans_the_job(self) -> bool:
        """Whether every rank holds this model. If not, the others may hold other stages of it."""
        meshes = (getattr(p, "device_mesh", None) for m in self.paths for p in m.parameters(False))
        sizes = {mesh.size() for mesh in meshes if mesh is not None}
        return dist.get_world_size() in sizes | {replica.group.size() for replica in self.replicas}
