"""The tiles of a weight, and their scales when it is sharded."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fp8comm import _C
from fp8comm._ops.quantize import quantize
from fp8comm._recipe import Recipe, scale_shape
from fp8comm.export._shard import Shard

TILE = _C.SCALE_GROUPS["tile"][0]


def has_whole_tiles(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and 0 not in shape and shape[-1] % TILE == shape[-2] % TILE == 0


def grid_of(shape: Sequence[int]) -> list[int]:
    return scale_shape(shape, Recipe("tile"))


def quantizing_join(shard: Shard) -> int:
    """The first of its joins after which no tile is cut in two. All ranks get the same answer."""
    joins, matrix_dim = shard.joins, len(shard.shape) - 2
    cutting = [i for i, join in enumerate(joins) if join.dim >= matrix_dim and join.step % TILE]
    return max(cutting, default=0)


def partial_scales(shard: Shard, local: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The whole weight's scales as int32s, if it had only the elements in `local`.

    A scale grows with its largest magnitude, and a NaN's bits exceed a number's. So a tile's scale
    is the greatest of those of its rows, on whichever ranks they are.
    """
    table = local.new_zeros(grid_of(shard.shape), dtype=torch.int32)
    if local.numel() == 0:
        return table
    *stack, row, column = shard.start
    if column % TILE:
        local = F.pad(local, (column % TILE, 0))
    rows = quantize(local, Recipe("block", pow2=recipe.pow2)).scale.view(torch.int32)
    padding = (0, 0, row % TILE, -(row + rows.shape[-2]) % TILE)
    tiles = F.pad(rows, padding).unflatten(-2, (-1, TILE)).amax(-2)
    first = (*stack, row // TILE, column // TILE)
    table[tuple(slice(i, i + n) for i, n in zip(first, tiles.shape, strict=True))] = tiles
    return table
