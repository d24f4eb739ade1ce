"""Tells the user what will travel in which format."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence

import torch.distributed as dist

from fp8comm import _C
from fp8comm._recipe import Recipe
from fp8comm.fsdp import _gradients, _weights
from fp8comm.fsdp._unit import Member, Unit

_NAMES_SHOWN = 3

_logger = logging.getLogger("fp8comm")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _format(recipe: Recipe) -> str:
    options = [option for option in ("pow2", "stochastic") if getattr(recipe, option)]
    return " ".join([recipe.scaling, str(recipe.dtype).removeprefix("torch.float8_"), *options])


def _direction(title: str, recipe: Recipe, routes: Sequence[tuple[Member, _C.Route]]) -> list[str]:
    names = defaultdict(list)
    for member, route in routes:
        if not member.is_empty:
            names[route.fallback].append(member.name)
    original = sum(route.original_bytes for _, route in routes)
    wire = sum(route.wire_bytes for _, route in routes)
    saved = 1 - wire / original if original else 0
    lines = [
        f"  {title}: {_count(len(names.pop('', [])), 'tensor')} as {_format(recipe)}; "
        f"{wire:,} bytes in place of {original:,}, {saved:.1%} saved"
    ]
    for reason, found in names.items():
        shown = ", ".join(found[:_NAMES_SHOWN] + ["..."] * (len(found) > _NAMES_SHOWN))
        lines.append(f"    {len(found)} unquantized ({reason}): {shown}")
    return lines


def _weight_lines(units: Sequence[Unit], recipe: Recipe) -> list[str]:
    weights = [_weights.describe(unit, m, recipe) for unit in units for m in unit.members]
    lines = _direction("weights", recipe, [(w.member, w.route(recipe)) for w in weights])
    if direct := sum(weight.keep_fp8 for weight in weights):
        lines.append(f"    {direct} handed to Float8Linear in FP8")
    if any(unit.group.reshards_to_fewer_ranks for unit in units):
        lines.append("    the regather after an integer reshard_after_forward stays wide")
    return lines


def _gradient_lines(units: Sequence[Unit], recipe: Recipe) -> list[str]:
    members = [member for unit in units for member in unit.members if member.parameter.trainable]
    lines = _direction("grads", recipe, [(m, _gradients.route(m, recipe)) for m in members])
    if any(unit.group.replica_group for unit in units):
        lines.append("    HSDP's all-reduce stays wide")
    return lines


def log(model: str, units: Sequence[Unit], weights: Recipe | None, grads: Recipe | None) -> None:
    if dist.get_rank() != 0 or not _logger.isEnabledFor(logging.INFO):
        return
    lines = [f"fp8comm.fsdp: {model}, {_count(len(units), 'unit')}"]
    lines += _weight_lines(units, weights) if weights else ["  weights: left to PyTorch"]
    lines += _gradient_lines(units, grads) if grads else ["  grads: left to PyTorch"]
    if alone := sum(unit.group.process_group.size() == 1 for unit in units):
        lines.append(f"  {_count(alone, 'unit')} sharded over one rank, where nothing is sent")
    text = "\n".join(lines)
    if _logger.hasHandlers():
        _logger.info(text)
    else:
        # Unless it has been configured, logging shows only warnings.
        print(text, file=sys.stderr)
