"""The parts of a model that DDP averages: its wrappers, and modules given to replicate()."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _topology
from fp8comm._compat import ddp
from fp8comm._compat.dtensor import local_of
from fp8comm._compat.replicate import Replicated, is_ddp_replicated
from fp8comm._policy import Candidate

Holders = dict[torch.Tensor, list[tuple[nn.Module, str]]]


@dataclass(frozen=True, eq=False)
class Replica:
    # The wrapper, or the module that was given to replicate().
    module: nn.Module
    class_name: str
    # None until the first forward under replicate().
    wrapper: DistributedDataParallel | None
    group: dist.ProcessGroup
    # For each parameter that is not ignored.
    candidates: Mapping[torch.Tensor, Candidate]
    # DDP expects sparse gradients of these alone, and gives each a bucket of its own.
    sparse: frozenset[torch.Tensor] = frozenset()

    def least_saving(self) -> int:
        """What a step's all-reduces must save together, of which there is one for each bucket."""
        trained = [parameter for parameter in self.candidates if parameter.requires_grad]
        # Tensor-parallel ranks with other sizes might decide otherwise, and their copies drift.
        if not trained or any(map(ddp.is_split_unevenly, trained)):
            return 0
        wrapper = self.wrapper
        cap = Replicated(self.module).bucket_bytes if wrapper is None else wrapper.bucket_bytes_cap
        buckets = min(len(trained), math.ceil(sum(p.nbytes for p in trained) / max(cap, 1)))
        return buckets * _topology.least_saving(self.group, trained[0].device, all_reduces=True)


def _candidates(holders: Holders) -> dict[torch.Tensor, Candidate]:
    return {p: Candidate(holders[p], p.shape, p.dtype, p.requires_grad) for p in holders}


def _of_wrapper(wrapper: DistributedDataParallel) -> Replica:
    ignored = ddp.ignored_parameters(wrapper)
    holders: Holders = defaultdict(list)
    for module in wrapper.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in ignored:
                holders[parameter].append((module, name))
    tables = (m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = frozenset(p for t in tables if t.sparse for p in t.parameters(recurse=False))
    class_name, group = type(wrapper.module).__name__, wrapper.process_group
    return Replica(wrapper, class_name, wrapper, group, _candidates(holders), sparse)


def _of_replicated(module: nn.Module) -> Replica:
    replicated = Replicated(module)
    holders: Holders = defaultdict(list)
    for full_name, parameter in replicated.named_parameters():
        path, _, name = full_name.rpartition(".")
        holders[parameter].append((module.get_submodule(path), name))
    if replicated.wrapper is None:
        # The wrapper will get the local part of a tensor-parallel weight.
        holders = {
            local_of(p).detach().requires_grad_(p.requires_grad): holders[p] for p in holders
        }
    class_name = type(module).__name__.removeprefix("DDP")
    return Replica(module, class_name, replicated.wrapper, replicated.group, _candidates(holders))


def replicas_of(modules: Iterable[nn.Module]) -> list[Replica]:
    return [
        _of_wrapper(module)
        if isinstance(module, DistributedDataParallel)
        else _of_replicated(module)
        for module in modules
        if isinstance(module, DistributedDataParallel) or is_ddp_replicated(module)
    ]
