"""The tiles of a weight, and the gather that makes them whole."""

from collections.abc import Sequence

from fp8comm import _C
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
