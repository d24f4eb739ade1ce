"""What a model's checkpoint holds. Every rank works it out alike, and sends nothing for it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from fp8comm import _names
from fp8comm._recipe import Recipe, as_recipe
from fp8comm.export import _wide_list
from fp8comm.export._layout import Layout, layout_of
from fp8comm.export._roles import reasons_of
from fp8comm.export._state import Entry, state_of, unwrapped


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    state: dict[str, Entry]
    layout: Layout
    # For each name in `state`, why it stays wide, or "". A conversion's sources agree.
    reasons: dict[str, str]
    wide_modules: list[str]


def _checked_recipe(operation: str, given: Recipe | str) -> Recipe:
    recipe = None if isinstance(given, str) and given != "tile" else as_recipe(operation, given)
    is_tile = recipe and (recipe.scaling, recipe.dtype) == ("tile", torch.float8_e4m3fn)
    if recipe is None or not is_tile or recipe.stochastic:
        raise ValueError(
            f"{operation}: recipe is {given!r}, but FP8 checkpoints hold tiles of e4m3; "
            "it takes 'tile' or Recipe('tile', pow2=True)"
        )
    return recipe


def make_plan(
    operation: str, model: nn.Module, recipe: Recipe | str, exempt: Iterable[str]
) -> Plan:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model is a {type(model).__name__}; it takes an nn.Module")
    recipe = _checked_recipe(operation, recipe)
    state = state_of(operation, model)
    paths = _names.module_paths(model)
    reasons = reasons_of(operation, paths, state, exempt)
    layout = layout_of(operation, unwrapped(model), state)
    reasons |= {name: why for name, why in layout.obstacles.items() if not reasons[name]}
    modules = {path: m for m, aliases in paths.items() for path in aliases}
    listed = _wide_list.settle(layout.conversions, modules, reasons)
    return Plan(recipe, state, layout, reasons, listed)
