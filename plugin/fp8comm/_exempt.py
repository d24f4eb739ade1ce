"""The names by which users know parameters, and the patterns that exempt them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def module_paths(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every path to each module, without checkpoint, compile and DDP wrappers."""
    paths: dict[nn.Module, list[str]] = defaultdict(list)

    def visit(module: nn.Module, path: str) -> None:
        paths[module].append(path)
        wrappers = (
            ("module",) if isinstance(module, nn.parallel.DistributedDataParallel) else _WRAPPERS
        )
        # named_children() would list a shared module under one name only.
        for name, child in module._modules.items():
            if child is not None:
                visit(child, path if name in wrappers else join(path, name))

    visit(model, "")
    return dict(paths)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def matching(operation: str, exempt: Iterable[str], names: Collection[str]) -> set[str]:
    """Those of `names` that a pattern matches."""
    if isinstance(exempt, str):
        raise TypeError(
            f"{operation}: exempt is the string {exempt!r}; "
            f"it takes a list of patterns, such as [{exempt!r}]"
        )
    if not isinstance(exempt, Iterable):
        raise TypeError(f"{operation}: exempt is {exempt!r}; it takes a list of patterns")
    matched = set()
    for pattern in exempt:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{operation}: exempt holds a {type(pattern).__name__}; it takes patterns of names"
            )
        found = {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            raise ValueError(
                f"{operation}: exempt has {pattern!r}, which matches no parameter; "
                f"a pattern must match a whole name, such as {next(iter(names))!r}"
            )
        matched |= found
    return matched
