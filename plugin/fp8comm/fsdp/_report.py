"""Tells the user what will travel in which format."""

from collections.abc import Sequence

from fp8comm._enabling import count, summary
from fp8comm._recipe import Recipe
from fp8comm.fsdp import _gradients, _weights
from fp8comm.fsdp._unit import Unit


def _weight_lines(units: Sequence[Unit], recipe: Recipe) -> list[str]:
    weights = [_weights.describe(unit, m, recipe) for unit in units for m in unit.members]
    lines = summary("weights", recipe, [(w.member.name, w.route(recipe)) for w in weights])
    if direct := sum(weight.keep_fp8 for weight in weights):
        lines.append(f"    {direct} handed to Float8Linear in FP8")
    if any(unit.group.reshards_to_fewer_ranks for unit in units):
        lines.append("    the regather after an integer reshard_after_forward stays wide")
    return lines


def _gradient_lines(units: Sequence[Unit], recipe: Recipe) -> list[str]:
    members = [member for unit in units for member in unit.members if member.parameter.trainable]
    lines = summary("grads", recipe, [(m.name, _gradients.route(m, recipe)) for m in members])
    if any(unit.group.replica_group for unit in units):
        lines.append("    HSDP's all-reduce stays wide")
    return lines


def report(
    model: str, units: Sequence[Unit], weights: Recipe | None, grads: Recipe | None
) -> list[str]:
    lines = [f"fp8comm.fsdp: {model}, {count(len(units), 'unit')}"]
    lines += _weight_lines(units, weights) if weights else ["  weights: left to PyTorch"]
    lines += _gradient_lines(units, grads) if grads else ["  grads: left to PyTorch"]
    if alone := sum(unit.group.process_group.size() == 1 for unit in units):
        lines.append(f"  {count(alone, 'unit')} sharded over one rank, where nothing is sent")
    return lines
