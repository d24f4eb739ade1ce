"""Finds what each unit's groups ask of a collective before they quantize it."""

from dataclasses import replace
from functools import cache

import torch.distributed as dist

from fp8comm import _copies, _topology
from fp8comm._routing import RecipeChoice, Terms
from fp8comm.fsdp._unit import Unit


def with_terms(
    units: list[Unit], weights: RecipeChoice | None, grads: RecipeChoice | None
) -> list[Unit]:
    """Collective in the units' groups and among their peers, where the recipes call for it."""
    # Most units are on the same ranks.
    agreed_terms = cache(_copies.agreed_terms)

    def terms(unit: Unit, group: dist.ProcessGroup, all_reduces: bool) -> Terms:
        choices = [grads] if all_reduces else [weights, grads]
        is_auto = any(choice and choice.is_auto for choice in choices)
        device = unit.group.device
        least = _topology.least_saving(group, device, all_reduces=all_reduces) if is_auto else 0
        if not (is_auto or grads) or not any(m.parameter.part.is_copy for m in unit.members):
            return Terms(least)
        # The shards lie between the replicas, so only the innermost group's gaps may hold peers.
        stride = _copies.stride_of(unit.group.data_parallel_groups[0])
        return agreed_terms(group, device, least, unit.peers, reduces=bool(grads), stride=stride)

    def completed(unit: Unit) -> Unit:
        group, replicas = unit.group, unit.group.replica_group
        return replace(
            unit,
            shard_terms=terms(unit, group.process_group, False) if unit.ranks > 1 else Terms(),
            replica_terms=terms(unit, replicas, True) if replicas else Terms(),
        )

    return list(map(completed, units))
