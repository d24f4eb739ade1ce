"""What is measured: each collective in bf16, and with each recipe that suits it."""

from typing import NamedTuple

import torch
import torch.distributed as dist

import fp8comm
from fp8comm._recipe import Recipe, as_recipe

GATHER, SCATTER, ALL_REDUCE = "all_gather", "reduce_scatter", "all_reduce"
BF16 = "bf16"
COLUMNS = 4096
ROW_BYTES = COLUMNS * torch.bfloat16.itemsize
RECIPES = {
    "block": Recipe("block"),
    "e2m5": Recipe("block", "e2m5"),
    "fp6": as_recipe("bench", "fp6"),
    "fp4": as_recipe("bench", "fp4"),
}
# Gathers carry weights, for which fp4 is too coarse. Reductions carry gradients.
RECIPES_OF = {
    GATHER: ("block", "e2m5", "fp6"),
    SCATTER: ("block", "fp4"),
    ALL_REDUCE: ("block", "fp4"),
}

# Newer versions of PyTorch deprecate the longer names.
_stock_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_stock_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Case(NamedTuple):
    collective: str
    # A key of RECIPES, or BF16 for PyTorch's own collective.
    recipe: str = BF16
    peer: bool = False

    def __str__(self) -> str:
        return f"{self.collective} in {self.recipe}{' over peer memory' if self.peer else ''}"

    @property
    def baseline(self) -> "Case":
        return Case(self.collective)

    def run(self, x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        """Collective. An all-reduce overwrites `x`, and the others allocate their result."""
        if self.recipe != BF16:
            ours = getattr(fp8comm, self.collective)
            result: torch.Tensor = ours(x, RECIPES[self.recipe], group=group)
        elif self.collective == GATHER:
            _stock_gather(result := x.new_empty(len(x) * group.size(), COLUMNS), x, group=group)
        elif self.collective == SCATTER:
            _stock_scatter(result := x.new_empty(len(x) // group.size(), COLUMNS), x, group=group)
        else:
            dist.all_reduce(result := x, group=group)
        return result


def fp8_cases(collective: str, with_peer: bool) -> list[Case]:
    routes = (False, True) if with_peer else (False,)
    return [Case(collective, recipe, peer) for peer in routes for recipe in RECIPES_OF[collective]]


def input_rows(collective: str, size: int, ranks: int) -> int:
    """Of one rank's input, where the whole tensor has `size` bytes."""
    return size // ROW_BYTES // (ranks if collective == GATHER else 1)
