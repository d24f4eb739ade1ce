from collections import Counter
from collections.abc import Iterable
from typing import TypedDict

import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._compat.process_groups import backend_of


class Stats(TypedDict):
    collectives: int
    original_bytes: int
    wire_bytes: int
    internode_bytes: int
    fallbacks: dict[str, int]


def _of_group(group: dist.ProcessGroup) -> _C.Stats:
    totals = _C.Stats()
    if (communicator := _groups.communicators.get(group)) is not None:
        totals += communicator.stats()
    if (backend := backend_of(group)) is not None:
        totals += backend._stats()
    return totals


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """This rank's totals on `group`, or on every group that this process has had.

    They count fp8comm's own collectives, and those of backend "fp8" that carry FP8. On PyTorch 2.16
    they miss a dist.broadcast on the CPU or before sm90, which PyTorch hands over as uint8.

    They include the gather or reduction of a unit that fsdp.enable leaves to PyTorch since nothing
    in it is rounded.
    """
    totals = _C.process_stats() if group is None else _of_group(_groups.resolve("stats", group))
    return Stats(
        collectives=totals.collectives,
        original_bytes=totals.original_bytes,
        wire_bytes=totals.wire_bytes,
        internode_bytes=totals.internode_bytes,
        fallbacks=totals.fallbacks,
    )


def count_fallbacks(group: dist.ProcessGroup, reasons: Iterable[str]) -> None:
    """Counts one tensor for each reason that is not empty."""
    if group.size() > 1:
        for reason, tensors in Counter(filter(None, reasons)).items():
            _groups.communicator(group).count_fallbacks(reason, tensors)
