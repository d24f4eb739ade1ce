"""The parts of a model that DDP averages: its wrappers, and modules given to replicate()."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _copies, _topology
from fp8comm._compat import ddp
from fp8comm._compat.replicate import Replicated, is_ddp_replicated
from fp8comm._policy import Candidate
from fp8comm._routing import RecipeChoice, Terms

Holders = dict[torch.Tensor, list[tuple[nn.Module, str]]]

_UNLIKE_DRAWS = (
    "tensor-parallel peers with uneven parts fill different buckets, and would draw different "
    "random numbers for their copies of a weight; use a recipe that is not stochastic"
)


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

    @property
    def bucket_bytes(self) -> int:
        wrapper = self.wrapper
        return Replicated(self.module).bucket_bytes if wrapper is None else wrapper.bucket_bytes_cap

    def terms(self, choice: RecipeChoice | None) -> Terms:
        """For one bucket. Collective, also among tensor-parallel peers."""
        trained = [parameter for parameter in self.candidates if parameter.requires_grad]
        if choice is None or not trained:
            return Terms()
        group, device, parts = self.group, trained[0].device, list(map(ddp.part_of, trained))
        least = _topology.least_saving(group, device, all_reduces=True) if choice.is_auto else 0
        if not any(part.is_copy for part in parts):
            return Terms(least)
        if choice.recipe.stochastic and any(part.is_uneven for part in parts):
            return Terms(objection=_UNLIKE_DRAWS)
        peers = _copies.peers_of(map(ddp.part_of, self.candidates))
        return _copies.agreed_terms(
            group, device, least, peers, reduces=True, stride=_copies.stride_of(group)
        )


def _candidates(holders: Holders) -> dict[torch.Tensor, Candidate]:
    return {
        p: Candidate(holders[p], ddp.part_of(p).whole_shape, p.dtype, p.requires_grad)
        for p in holders
    }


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
        holders = {ddp.localized(p): holders[p] for p in holders}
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
