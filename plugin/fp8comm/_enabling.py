"""What fsdp.enable and ddp.enable share: the checks of their arguments, and their log."""

import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.distributed as dist

from fp8comm import _C
from fp8comm._recipe import Recipe, as_recipe

_NAMES_SHOWN = 3

_logger = logging.getLogger("fp8comm")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


class Wide(NamedTuple):
    """A route that the core does not know of."""

    fallback: str
    original_bytes: int
    wire_bytes: int


def optional_recipe(operation: str, direction: str, given: Recipe | str | None) -> Recipe | None:
    if not isinstance(given, Recipe | str | None):
        raise TypeError(
            f"{operation}: {direction} is {given!r}; it takes a Recipe, a scaling's name or None"
        )
    try:
        return None if given is None else as_recipe(operation, given)
    except ValueError as error:
        raise ValueError(f"{operation}: {direction}: {error}") from None


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _format(recipe: Recipe) -> str:
    options = [option for option in ("pow2", "stochastic") if getattr(recipe, option)]
    return " ".join([recipe.scaling, str(recipe.dtype).removeprefix("torch.float8_"), *options])


def summary(
    direction: str, recipe: Recipe, routes: Sequence[tuple[str, _C.Route | Wide]]
) -> list[str]:
    """The log's lines on how the named tensors will travel."""
    names = defaultdict(list)
    for name, route in routes:
        if route.original_bytes:
            names[route.fallback].append(name)
    original = sum(route.original_bytes for _, route in routes)
    wire = sum(route.wire_bytes for _, route in routes)
    saved = 1 - wire / original if original else 0
    lines = [
        f"  {direction}: {count(len(names.pop('', [])), 'tensor')} as {_format(recipe)}; "
        f"{wire:,} bytes in place of {original:,}, {saved:.1%} saved"
    ]
    for reason, found in names.items():
        shown = ", ".join(found[:_NAMES_SHOWN] + ["..."] * (len(found) > _NAMES_SHOWN))
        lines.append(f"    {len(found)} unquantized ({reason}): {shown}")
    return lines


def log(lines: Callable[[], list[str]]) -> None:
    """On rank 0."""
    if dist.get_rank() != 0 or not _logger.isEnabledFor(logging.INFO):
        return
    text = "\n".join(lines())
    if _logger.hasHandlers():
        _logger.info(text)
    else:
        # Unless it has been configured, logging shows only warnings.
        print(text, file=sys.stderr)
