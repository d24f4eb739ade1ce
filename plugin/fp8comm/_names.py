"""The names by which users know parameters, and the patterns that select them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from fp8comm._compat.modules import children

Paths = dict[nn.Module, list[str]]

# peft wraps the model, and each layer that it adapts. These methods return what was wrapped.
_UNWRAPPING_METHODS = ("get_base_model", "get_base_layer")


def module_paths(model: nn.Module) -> Paths:
    """Every path to each module, without checkpoint, compile and DDP wrappers.

    Under peft, a module also keeps the path that it had before.
    """
    paths: Paths = defaultdict(list)

    def visit(module: nn.Module, path: str) -> None:
        if path in paths[module]:
            return
        paths[module].append(path)
        for name, child in children(module):
            visit(child, join(path, name) if name else path)
        is_of_peft = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
        for method in _UNWRAPPING_METHODS if is_of_peft else ():
            # Of the class, since wrappers forward the attributes that they lack.
            if hasattr(type(module), method) and (base := getattr(module, method)()) in paths:
                visit(base, path)

    visit(model, "")
    return dict(paths)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def matching(what: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """Those of `names` that a pattern matches. `what` names the operation and the argument."""
    if isinstance(patterns, str):
        raise TypeError(
            f"{what} is the string {patterns!r}; "
            f"it takes a list of patterns, such as [{patterns!r}]"
        )
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{what} is {patterns!r}; it takes a list of patterns")
    matched = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{what} holds a {type(pattern).__name__}; it takes patterns of names")
        found = {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            raise ValueError(
                f"{what} has {pattern!r}, which matches no parameter; "
                f"a pattern must match a whole name, such as {next(iter(names))!r}"
            )
        matched |= found
    return matched
