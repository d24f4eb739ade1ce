"""The order in which a DTensor's placements cut it."""

from math import prod
from typing import Any


def cuts_of(what: str, dtensor: Any) -> list[tuple[int, int]]:  # noqa: ANN401
    """The mesh's dimension and the tensor's, for each torch.chunk that leads to the local shard."""
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    mesh = dtensor.device_mesh
    cuts: list[tuple[int, int]] = []
    last: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(dtensor.placements))):
        if isinstance(placement, Replicate):
            continue
        is_strided = isinstance(placement, _StridedShard)
        if is_strided or type(placement) is Shard:
            dim = placement.dim % dtensor.dim()
            if not is_strided:
                cuts.insert(0, (axis, dim))
                continue
            # This is how FSDP2 says that it cuts what the mesh's later dimensions have left.
            later = prod(mesh.size(other) for other, along in cuts if along == dim)
            if placement.split_factor == later and all(along != dim for _, along in last):
                last.append((axis, dim))
                continue
        raise NotImplementedError(
            f"{what} has the placements {dtensor.placements}; it takes Shard, Replicate, and what "
            "fully_shard makes of them, so redistribute it first"
        )
    cuts = [(axis, dim) for axis, dim in cuts + last if mesh.size(axis) > 1]
    # Cuts along different dimensions commute. FSDP2's, which is early in the mesh, comes last.
    return sorted(cuts, key=lambda cut: -min(axis for axis, dim in cuts if dim == cut[1]))
