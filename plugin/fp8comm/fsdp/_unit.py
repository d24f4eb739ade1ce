"""The units of a model: FSDP2's parameter groups, with each parameter's name and exemptions."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from torch import nn

from fp8comm import _names, _policy
from fp8comm._compat.fsdp.group import Group, groups_of, is_replicated
from fp8comm._compat.fsdp.parameter import Parameter
from fp8comm._routing import ring_bytes


@dataclass(frozen=True)
class Member:
    verdict: _policy.Verdict
    parameter: Parameter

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


def units_of(model: nn.Module, exempt: Iterable[str], include: Iterable[str]) -> list[Unit]:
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
    verdicts = iter(_policy.decide("fsdp.enable", paths, candidates, exempt, include))

    def unit(group: Group) -> Unit:
        name = ", ".join(paths[module][0] for module in group.modules if module in paths)
        members = map(Member, islice(verdicts, len(group.parameters)), group.parameters)
        return Unit(name or class_name(model), group, list(members))

    return [unit(group) for group in groups]
