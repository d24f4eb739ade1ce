from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import overload

import torch
from torch.compiler import is_dynamo_compiling

from fp8comm import _C
from fp8comm._C import SCALE_GROUPS
from fp8comm._compat.tracing import is_traced

# What Recipe.dtype holds for each name: PyTorch's dtype, if it has one.
_FORMATS: dict[str, torch.dtype | str] = {
    "e4m3": torch.float8_e4m3fn,
    "e4m3fn": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m5": "e2m5",
    "e2m3": "e2m3",
    "e2m1": "e2m1",
}
# The scaling and the format of each recipe whose name is not a scaling's.
_NARROW_RECIPES = {"fp6": ("block", "e2m3"), "fp4": ("mx", "e2m1")}


@dataclass(frozen=True)
class Recipe:
    """How to quantize.

    scaling: which elements share a scale: "tensor", "row", "block" (128 neighbours in a row),
        "tile" (128 x 128) or "mx" (32 neighbours, with an e8m0 scale).
    dtype: torch.float8_e4m3fn or "e4m3", torch.float8_e5m2 or "e5m2"; or a format that exists
        only on the wire: "e2m5" (8 bits, more precise), "e2m3" (6 bits) or "e2m1" (4 bits).
    pow2: use powers of two as scales.
    stochastic: round to either neighbour, with probability by distance, so that errors average
        out over calls.
    seed: with the state of PyTorch's generator, it fixes the draws of `stochastic`.

    The draws for a model's gradients follow a count of reductions instead of the generator if the
    model has no tensor-parallel DTensor and its data parallelism leaves out some of the job's
    ranks, which may hold copies of a weight. A resumed run then has other draws. So has its first
    step under DDP, whose buckets are not yet in their final order.
    """

    scaling: str = "block"
    dtype: torch.dtype | str = torch.float8_e4m3fn
    pow2: bool = False
    stochastic: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in (("scaling", str), ("pow2", bool), ("stochastic", bool), ("seed", int)):
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"Recipe: {name} is {value!r}; it takes a {kind.__name__}")
        if isinstance(self.dtype, str) and self.dtype in _FORMATS:
            object.__setattr__(self, "dtype", _FORMATS[self.dtype])
        elif self.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise ValueError(
                f"Recipe: dtype is {self.dtype!r}; it takes torch.float8_e4m3fn or "
                "torch.float8_e5m2, or the name 'e4m3', 'e5m2', 'e2m5', 'e2m3' or 'e2m1'"
            )
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"Recipe: seed is {self.seed}; it takes 0 to 2**64 - 1")
        # Dynamo cannot enter the extension. An operator makes the recipe again, from its name.
        if is_dynamo_compiling():
            return
        try:
            native(self)
        except ValueError as error:
            raise ValueError(f"Recipe: {error}") from None


def format_name(recipe: Recipe) -> str:
    if isinstance(recipe.dtype, str):
        return recipe.dtype
    return "e4m3fn" if recipe.dtype == torch.float8_e4m3fn else "e5m2"


def code_dtype(recipe: Recipe) -> torch.dtype:
    """The dtype of a tensor of its codes."""
    if isinstance(recipe.dtype, str):
        raise ValueError(
            f"no tensor can hold codes of {recipe.dtype}, which is a format for the wire; "
            "receive a wide dtype, or use 'e4m3' or 'e5m2'"
        )
    return recipe.dtype


@lru_cache
def native(recipe: Recipe) -> _C.Recipe:
    dtype = format_name(recipe)
    return _C.Recipe(recipe.scaling, dtype, recipe.pow2, recipe.stochastic, recipe.seed)


def _parse(name: str) -> Recipe:
    if name in _NARROW_RECIPES:
        scaling, dtype = _NARROW_RECIPES[name]
        return Recipe(scaling, dtype)
    try:
        return Recipe(name)
    except ValueError as error:
        raise ValueError(f"{error}, or {', or '.join(_NARROW_RECIPES)}") from None


_named = lru_cache(_parse)


def as_recipe(operation: str, recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str):
        return _parse(recipe) if is_dynamo_compiling() else _named(recipe)
    raise TypeError(f"{operation}: recipe is {recipe!r}; it takes a Recipe or a name of one")


@overload
def name_of(recipe: Recipe) -> str: ...
@overload
def name_of(recipe: None) -> None: ...
def name_of(recipe: Recipe | None) -> str | None:
    """The form in which an operator takes it."""
    if recipe is None:
        return None
    dtype = format_name(recipe)
    return f"{recipe.scaling},{dtype},{recipe.pow2},{recipe.stochastic},{int(recipe.seed)}"


@lru_cache
def recipe_named(name: str) -> Recipe:
    scaling, dtype, pow2, stochastic, seed = name.rsplit(",", 4)
    return Recipe(scaling, dtype, pow2 == "True", stochastic == "True", int(seed))


def scale_shape(shape: Sequence[int], recipe: Recipe) -> list[int]:
    if not is_traced():
        return _C.scale_shape(shape, native(recipe))
    # The extension takes no symbolic lengths.
    rows, columns, _ = SCALE_GROUPS[recipe.scaling]
    if rows > 1 and len(shape) < 2:
        raise ValueError(
            f"{recipe.scaling} scaling needs two dimensions, but has {len(shape)}; use block"
        )
    counts = list(shape) if rows else []
    if counts:
        counts[-1] = (counts[-1] + columns - 1) // columns if columns else 1
    if rows > 1:
        counts[-2] = (counts[-2] + rows - 1) // rows
    return counts


def scale_dtype(recipe: Recipe) -> torch.dtype:
    return SCALE_GROUPS[recipe.scaling][2]
