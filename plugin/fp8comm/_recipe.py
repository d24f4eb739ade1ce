from dataclasses import dataclass
from functools import lru_cache

import torch

from fp8comm import _C


@dataclass(frozen=True)
class Recipe:
    """How to quantize.

    scaling: which elements share a scale: "tensor", "row", "block" (128 neighbours in a row),
        "tile" (128 x 128) or "mx" (32 neighbours, with an e8m0 scale).
    dtype: torch.float8_e4m3fn or torch.float8_e5m2.
    pow2: use powers of two as scales.
    stochastic: round to either neighbour, with probability by distance, so that errors average
        out over calls.
    seed: with the count of calls made, it fixes the draws of `stochastic`.
    """

    scaling: str = "block"
    dtype: torch.dtype = torch.float8_e4m3fn
    pow2: bool = False
    stochastic: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in (("scaling", str), ("pow2", bool), ("stochastic", bool), ("seed", int)):
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"Recipe: {name} is {value!r}; it takes a {kind.__name__}")
        if self.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise ValueError(
                f"Recipe: dtype is {self.dtype!r}; "
                "it takes torch.float8_e4m3fn or torch.float8_e5m2"
            )
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"Recipe: seed is {self.seed}; it takes 0 to 2**64 - 1")
        try:
            native(self)
        except ValueError as error:
            raise ValueError(f"Recipe: {error}") from None


@lru_cache
def native(recipe: Recipe) -> _C.Recipe:
    return _C.Recipe(recipe.scaling, recipe.dtype, recipe.pow2, recipe.stochastic, recipe.seed)


_named = lru_cache(Recipe)


def as_recipe(operation: str, recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str):
        return _named(recipe)
    raise TypeError(f"{operation}: recipe is {recipe!r}; it takes a Recipe or a scaling's name")


def scale_dtype(recipe: Recipe) -> torch.dtype:
    return torch.float8_e8m0fnu if recipe.scaling == "mx" else torch.float32
