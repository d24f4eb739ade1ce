"""A collective call, and the chunks and slots that src/collectives/part.cpp cuts it into."""

import math
from dataclasses import dataclass
from enum import Enum

MIB = 1 << 20
GPUS_PER_NODE = 8
BLOCK = 128
HEADER_BYTES = 16
SMALLEST_SLOT = BLOCK * BLOCK + 64


class Collective(Enum):
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_REDUCE = "all-reduce"


@dataclass(frozen=True)
class Call:
    collective: Collective
    ranks: int  # Up to one node, or whole nodes.
    size: int  # Bytes of the whole unquantized tensor.
    width: int = 2  # Bytes of an element.

    @property
    def team(self) -> int:
        """The ranks of a node."""
        return min(self.ranks, GPUS_PER_NODE)

    @property
    def nodes(self) -> int:
        return self.ranks // self.team


@dataclass(frozen=True)
class Chunks:
    count: int
    slot: int  # Bytes of one rank's part of one chunk, on the wire.
    wide: int  # The same, unquantized.


def slot_bytes(elements: int) -> int:
    """A header, then codes and an fp32 scale a block, each padded to 16 bytes."""
    scales = 4 * math.ceil(elements / BLOCK)
    return HEADER_BYTES + sum(16 * math.ceil(part / 16) for part in (elements, scales))


def cut(call: Call, chunk_mib: float) -> Chunks:
    """Halves each rank's shard until it fits its slot."""
    even_share = chunk_mib * MIB / call.ranks
    elements = math.ceil(call.size / call.width / call.ranks)
    if call.collective is Collective.ALL_GATHER:
        room = max(even_share / 2, SMALLEST_SLOT) + even_share / 2
    else:
        room = max(even_share, SMALLEST_SLOT)
    count = 1
    while slot_bytes(elements) > room:
        count, elements = 2 * count, math.ceil(elements / 2)
    return Chunks(count, slot_bytes(elements), elements * call.width)
