"""The units of a model: FSDP2's parameter groups, with each parameter's name and exemptions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Literal

import torch.distributed as dist
from torch import nn

from fp8comm import _copies, _names, _policy
from fp8comm._compat.fsdp.group import Group, groups_of, is_replicated
from fp8comm._compat.fsdp.parameter import Parameter
from fp8comm._routing import Terms, ring_bytes


@dataclass(frozen=True)
class Member:
    verdict: _policy.Verdict
    parameter: Parameter
    # What keep_fp8 says: that a pattern names it, or that it is wanted if it is a linear's weight.
    keep: Literal["named", "linear", ""] = ""

    @property
    def name(self) -> str:
        return self.verdict.name

    @property
    def is_empty(self) -> bool:
        return 0 in self.parameter.shape


@dataclass(frozen=True)
class Unit:
    name: str
    group: Group
    members: list[Member]
    # The groups of its tensor-parallel peers, also if only other units' parameters tell of them.
    peers: tuple[dist.ProcessGroup, ...]
    # Among the shards and among the replicas. _terms.py sets them.
    shard_terms: Terms = field(default_factory=Terms)
    replica_terms: Terms = field(default_factory=Terms)

    @cached_property
    def largest(self) -> Unit:
        """As the peer with the largest parts holds it. Routes follow that, so all peers' agree."""
        members = [
            replace(m, parameter=m.parameter.as_largest_part(self.ranks))
            if m.parameter.is_split_unevenly
            else m
            for m in self.members
        ]
        return replace(self, members=members)

    @property
    def ranks(self) -> int:
        return self.group.ranks

    def stock_bytes(self, whole_bytes: int) -> int:
        return ring_bytes(whole_bytes, self.ranks)


def class_name(module: nn.Module) -> str:
    """The name that its class had before fully_shard or replicate()."""
    return type(module).__name__.removeprefix("Replicate" if is_replicated(module) else "FSDP")


def _candidate(
    parameter: Parameter, paths: _names.Paths, earlier: _policy.Role
) -> _policy.Candidate:
    if not any(module in paths for module, _ in parameter.holders):
        raise ValueError(
            f"fsdp.enable: model shares a unit with a {type(parameter.holders[0][0]).__name__} "
            "outside it; pass a module around all that fully_shard was given together"
        )
    return _policy.Candidate(
        parameter.holders,
        parameter.global_shape,
        parameter.unsharded_dtype,
        parameter.trainable,
        parameter.is_subclass,
        earlier,
    )


def _earlier_roles(group: Group) -> list[_policy.Role]:
    if group.attachment is None:
        return [_policy.Role()] * len(group.parameters)
    return [member.verdict.role for member in group.attachment.unit.members]


def _peers(groups: list[Group]) -> dict[Group, tuple[dist.ProcessGroup, ...]]:
    """Units on the same ranks have the same peers. An earlier call may have seen more units."""
    known: dict[object, list[dist.ProcessGroup]] = defaultdict(list)
    for group in groups:
        peers = known[tuple(group.data_parallel_groups)]
        peers += group.attachment.unit.peers if group.attachment else ()
        peers += _copies.peers_of(parameter.part for parameter in group.parameters)
    return {g: tuple(dict.fromkeys(known[tuple(g.data_parallel_groups)])) for g in groups}


def units_of(
    model: nn.Module,
    exempt: Iterable[str],
    include: Iterable[str],
    keep_fp8: bool | list[str] = False,
) -> list[Unit]:
    paths = _names.module_paths(model)
    groups = groups_of(paths)
    if not groups:
        raise ValueError(
            f"fsdp.enable: model, a {type(model).__name__}, has no FSDP2 unit with parameters; "
            "call fully_shard first, or the replicate() of replicate_with_fsdp, and pass a module "
            "that it was applied to or one around it"
        )
    candidates = [
        _candidate(parameter, paths, earlier)
        for group in groups
        for parameter, earlier in zip(group.parameters, _earlier_roles(group), strict=True)
    ]
    verdicts = _policy.decide("fsdp.enable", paths, candidates, exempt, include)
    aliases = [candidate.names(paths) for candidate in candidates]
    patterns = [] if isinstance(keep_fp8, bool) else keep_fp8
    named = _names.matching("fsdp.enable: keep_fp8", patterns, list(chain(*aliases)))
    members = (
        Member(
            verdict,
            parameter,
            "linear" if keep_fp8 is True else "" if named.isdisjoint(names) else "named",
        )
        for verdict, parameter, names in zip(
            verdicts, (p for group in groups for p in group.parameters), aliases, strict=True
        )
    )
    peers = _peers(groups)

    def unit(group: Group) -> Unit:
        name = ", ".join(paths[module][0] for module in group.modules if module in paths)
        own = list(islice(members, len(group.parameters)))
        return Unit(name or class_name(model), group, own, peers[group])

    return [unit(group) for group in groups]
