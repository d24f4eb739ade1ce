"""A group's parameters under the names and exemptions of one call of enable."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from fp8comm import _exempt
from fp8comm.fsdp._internals import Group, Parameter, groups_of


@dataclass(frozen=True)
class Member:
    name: str
    exempt: bool
    parameter: Parameter

    @property
    def is_empty(self) -> bool:
        return 0 in self.parameter.shape


@dataclass(frozen=True)
class Unit:
    name: str
    group: Group
    members: list[Member]


def class_name(module: nn.Module) -> str:
    """As it was before fully_shard."""
    return type(module).__name__.removeprefix("FSDP")


def units_of(model: nn.Module, exempt: Iterable[str]) -> list[Unit]:
    paths = _exempt.module_paths(model)
    groups = groups_of(paths)
    if not groups:
        raise ValueError(
            f"fsdp.enable: model, a {type(model).__name__}, has no FSDP2 unit with parameters; "
            "call fully_shard first, and pass a module that it was applied to or one around it"
        )
    names = {
        parameter: [
            _exempt.join(path, name)
            for module, name in parameter.holders
            for path in paths.get(module, ())
        ]
        for group in groups
        for parameter in group.parameters
    }
    for parameter, aliases in names.items():
        if not aliases:
            raise ValueError(
                f"fsdp.enable: model shares a unit with a {type(parameter.holders[0][0]).__name__} "
                "outside it; pass a module around all that fully_shard was given together"
            )
    every_name = [name for aliases in names.values() for name in aliases]
    exempted = _exempt.matching("fsdp.enable", exempt, every_name)

    def unit(group: Group) -> Unit:
        name = ", ".join(paths[module][0] for module in group.modules if module in paths)
        members = [
            Member(names[p][0], not exempted.isdisjoint(names[p]), p) for p in group.parameters
        ]
        return Unit(name or class_name(model), group, members)

    return [unit(group) for group in groups]
