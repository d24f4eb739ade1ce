"""What a call of NCCL costs on a machine. It is plain data, and needs neither PyTorch nor a GPU."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from published import KIB, Call

# Assumed, in bytes a microsecond. NCCL counts 20.6 GB/s for one of an H100's NVLinks, and the
# published gather on 80 GPUs needs 20.3 from each of 16 channels.
CHANNEL_RATE = 20_600
# Assumed: NCCL starts another channel for each so many bytes.
BYTES_A_CHANNEL = 32 * KIB
# Assumed: the host's time for a send and its receive.
HOST_US_A_PEER = 1.0


@dataclass(frozen=True)
class Curve:
    """Microseconds by the bytes of the whole buffer: straight between its points, and beyond them
    at the best rate that any of them has."""

    points: Mapping[int, float]

    def busy(self, size: float) -> float:
        """For how long the bytes fill the link. The rest of a call's time is latency."""
        return size * min(time / point for point, time in self.points.items())

    def latency(self, size: float) -> float:
        sizes = sorted(self.points)
        above = bisect.bisect(sizes, size)
        low, high = sizes[max(above - 1, 0)], sizes[min(above, len(sizes) - 1)]
        at_low, at_high = (max(0.0, self.points[end] - self.busy(end)) for end in (low, high))
        return at_low if low == high else at_low + (at_high - at_low) * (size - low) / (high - low)

    def scaled(self, traffic: float, added_us: float) -> "Curve":
        """With `traffic` times the bytes on the link, and more latency."""
        points = self.points.items()
        return Curve({at: time + (traffic - 1) * self.busy(at) + added_us for at, time in points})


@dataclass(frozen=True)
class Fabric:
    """The links among the ranks of one communicator."""

    ranks: int
    ranks_a_node: int
    curves: Mapping[Call, Curve]
    # What NCCL takes when it is left to itself.
    ring_channels: int
    send_channels: int


@dataclass(frozen=True)
class Machine:
    """The first fabric joins all GPUs. Others join a node, or the GPUs of one place in all."""

    title: str
    fabrics: tuple[Fabric, ...]
    capability: tuple[int, int] = (9, 0)

    def __post_init__(self) -> None:
        if len({fabric.ranks for fabric in self.fabrics}) < len(self.fabrics):
            raise ValueError(f"{self.title}: its communicators must all differ in size")

    @property
    def whole(self) -> Fabric:
        return self.fabrics[0]

    def fabric_of(self, ranks: int) -> Fabric:
        by_ranks = {fabric.ranks: fabric for fabric in self.fabrics}
        if ranks not in by_ranks:
            raise ValueError(f"{self.title} has groups of {sorted(by_ranks)} ranks, not of {ranks}")
        return by_ranks[ranks]


@dataclass(frozen=True)
class Communicator:
    """The counts of channels are fields of ncclConfig_t, which are negative if unset."""

    ranks: int
    least_channels: int = -1
    most_channels: int = -1
    channels_a_net_peer: int = -1
    # Whether it has some ranks of one node, but not all.
    is_part_of_node: bool = False

    def channels(self, usual: int) -> int:
        wanted = max(usual, self.least_channels)
        return min(wanted, self.most_channels) if self.most_channels > 0 else wanted


@dataclass(frozen=True)
class Cost:
    """In microseconds. See wire.hpp."""

    channels: int
    host: float
    latency: float
    on_channels: float
    on_node_link: float
    on_network: float

    @property
    def alone(self) -> float:
        return self.latency + max(self.on_channels, self.on_node_link, self.on_network)


def _channels_for(size: float, channels: int) -> int:
    return max(1, min(channels, math.ceil(size / BYTES_A_CHANNEL)))


def collective_cost(machine: Machine, comm: Communicator, call: Call, size: int) -> Cost:
    """A ring across nodes fills both links at once."""
    fabric = machine.fabric_of(comm.ranks)
    curve, near = fabric.curves[call], fabric.ranks_a_node
    channels = comm.channels(fabric.ring_channels)
    return Cost(
        _channels_for(size, channels),
        host=0,
        latency=curve.latency(size),
        on_channels=size * (1 - 1 / comm.ranks) / (channels * CHANNEL_RATE),
        on_node_link=machine.fabric_of(near).curves[call].busy(size) if near > 1 else 0,
        on_network=curve.busy(size) if near < comm.ranks else 0,
    )


def exchange_cost(machine: Machine, comm: Communicator, sent: Sequence[int]) -> Cost:
    """Of a group of sends and receives. `sent` has the bytes for each rank, or -1 for no message.

    It pays the latency of a message to every rank, however many of them are empty. In a part of a
    node, that is the latency of the whole node's all-to-all with messages as long as its longest.
    """
    if comm.is_part_of_node:
        node = Communicator(machine.whole.ranks_a_node, comm.least_channels, comm.most_channels)
        even = exchange_cost(machine, node, [max(sent)] * node.ranks)
        return replace(exchange_cost(machine, node, sent), latency=even.latency)
    fabric = machine.fabric_of(comm.ranks)
    curve, near = fabric.curves[Call.ALL_TO_ALL], fabric.ranks_a_node
    parts = [0, *(max(part, 0) for part in sent[1:])]
    channels = channels_a_peer = comm.channels(fabric.send_channels)
    # Each level's `size` is that of the even all-to-all which puts as many bytes on its link.
    size = on_node_link = on_network = 0.0
    if near > 1:
        size = sum(parts[:near]) * near / (near - 1)
        on_node_link = machine.fabric_of(near).curves[Call.ALL_TO_ALL].busy(size)
    if near < comm.ranks:
        size = sum(parts[near:]) * comm.ranks / (comm.ranks - near)
        on_network = curve.busy(size)
        # In a communicator that spans nodes, a peer on the same node gets as few as any other.
        usual = 1 if comm.ranks >= 256 else 2
        channels_a_peer = comm.channels_a_net_peer if comm.channels_a_net_peer > 0 else usual
    return Cost(
        _channels_for(sum(parts), channels),
        host=HOST_US_A_PEER * sum(part >= 0 for part in sent),
        latency=curve.latency(size),
        on_channels=max(sum(parts) / channels, max(parts) / channels_a_peer) / CHANNEL_RATE,
        on_node_link=on_node_link,
        on_network=on_network,
    )
