"""What a DTensor's spec says of the ranks that hold the other parts of a parameter."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class Part(NamedTuple):
    """A rank's part of a parameter under tensor or expert parallelism. Without those, all of it."""

    whole_shape: torch.Size
    # That of the first peer, which no other's exceeds.
    largest_shape: torch.Size
    # The groups of the peers, one for each dimension of their mesh.
    peers: tuple[dist.ProcessGroup, ...] = ()
    is_uneven: bool = False
    # Whether a peer, if there is one, holds the same elements.
    is_copy: bool = True


def part_of(shape: torch.Size, spec: Any, data_parallel_dims: Collection[int] = ()) -> Part:  # noqa: ANN401
    """shape: of this rank's part. spec: None for a plain tensor."""
    if spec is None:
        return Part(shape, shape)
    mesh = spec.mesh
    dims = [dim for dim in range(mesh.ndim) if dim not in data_parallel_dims and mesh.size(dim) > 1]
    splits = list(zip(spec.shape, spec.num_shards_map, strict=True))
    is_uneven = any(length % count for length, count in splits)
    return Part(
        spec.shape,
        torch.Size(-(-length // count) for length, count in splits) if is_uneven else shape,
        tuple(map(mesh.get_group, dims)),
        is_uneven,
        not dims or any(spec.placements[dim].is_replicate() for dim in dims),
    )
