"""The config's list of the modules that a loader must leave wide."""

from collections.abc import Callable, Mapping, Sequence

from torch import nn

from fp8comm._compat.transformers import EXPERTS
from fp8comm.export._conversions import Conversion
from fp8comm.export._state import parent_of


def _unit_of(name: str) -> str:
    """The module that a loader converts, or leaves, as a whole."""
    before, found, _ = name.partition(f"{EXPERTS}.")
    return before + EXPERTS if found else parent_of(name)


def _entries(
    conversions: Sequence[Conversion],
    modules: Mapping[str, nn.Module],
    reasons: Mapping[str, str],
) -> list[str]:
    """Each has its name in the model and, for other engines, that in the checkpoint."""

    def is_listed(name: str) -> bool:
        # To list a module is to list all within it, so a container is not listed for its tables.
        module = modules.get(parent_of(name))
        is_leaf = module is not None and next(module.children(), None) is None
        return f"{EXPERTS}." in name or (is_leaf and name.endswith(".weight"))

    # These include a tied head, though the checkpoint has no tensor for it.
    names = [
        path
        for path, module in modules.items()
        if isinstance(module, nn.Linear) and reasons.get(f"{path}.weight", "absent")
    ]
    for conversion in conversions:
        sources = conversion.sources
        if any(reasons[n] and sources[n].dim() > 1 and is_listed(n) for n in sources):
            names += map(_unit_of, sources)
            names += (_unit_of(name) for name in conversion.targets if name.endswith(".weight"))
    return sorted(set(names) - {""})


def _coverage(listed: Sequence[str]) -> Callable[[str], bool]:
    """Whether the loader leaves a weight's module wide. An entry matches a path's start or end."""
    starts, ends = tuple(f"{entry}." for entry in listed), tuple(listed)
    return lambda name: name.startswith(starts) or parent_of(name).endswith(ends)


def settle(
    conversions: Sequence[Conversion], modules: Mapping[str, nn.Module], reasons: dict[str, str]
) -> list[str]:
    """The list. It also keeps wide what shares an entry, or a conversion, with a wide weight."""
    while True:
        listed = _entries(conversions, modules, reasons)
        is_covered = _coverage(listed)
        shared = [
            name
            for conversion in conversions
            if any(reasons[name] or is_covered(name) for name in conversion.sources)
            for name in conversion.sources
            if not reasons[name]
        ]
        if not shared:
            return listed
        reasons.update(dict.fromkeys(shared, "shared"))
