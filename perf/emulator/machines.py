"""The emulated machines. What is not in published.py is assumed, counts of channels included."""

import math
from dataclasses import replace

import published
from costs import Curve, Fabric, Machine
from published import GIB, MIB, Call, Table

GPUS_A_NODE = 8
# What NCCL's tuner expects of a hop with the protocol LL128, which favours bf16's large rings.
RING_NVLINK_US, RING_NETWORK_US, TREE_NETWORK_US = 1.9, 4.0, 8.5
# 100 Gb/s, in bytes a microsecond, which the GPUs of a node share.
ETHERNET_RATE, ETHERNET_MESSAGE_US = 12_000, 40.0


def _curves(table: Table) -> dict[Call, Curve]:
    return {call: Curve(points) for call, points in table.items()}


def pcie_node(title: str, gpus: int, table: Table, capability: tuple[int, int] = (8, 9)) -> Machine:
    fabric = Fabric(gpus, gpus, _curves(table), ring_channels=4, send_channels=8)
    return Machine(title, (fabric,), capability)


def _with_reductions(gather: Curve, all_to_all: Curve) -> dict[Call, Curve]:
    """A reduce-scatter is taken to last as long as a gather, and an all-reduce twice as long."""
    return {
        Call.ALL_GATHER: gather,
        Call.REDUCE_SCATTER: gather,
        Call.ALL_REDUCE: Curve({size: 2 * time for size, time in gather.points.items()}),
        Call.ALL_TO_ALL: all_to_all,
    }


_H100_NODE = Fabric(8, 8, _curves(published.H100_NODE), ring_channels=24, send_channels=32)
_TEN_NODES = Fabric(80, 8, _curves(published.TEN_NODES), ring_channels=16, send_channels=16)
_ONE_RANK_EACH = Fabric(
    10, 1, _with_reductions(*_curves(published.TEN_NODES_ONE_RANK_EACH).values()), 4, 4
)


def _message_us() -> float:
    """What a further peer adds to an all-to-all: the tables have one of 10 ranks and one of 80."""
    few, many = _ONE_RANK_EACH, _TEN_NODES
    short, long = (fabric.curves[Call.ALL_TO_ALL].latency(32 * MIB) for fabric in (few, many))
    return (long - short) / (many.ranks - few.ranks)


def _grown(fabric: Fabric, nodes: int) -> Fabric:
    """Extrapolates to more nodes, on a network that does not get congested."""
    ranks, before = nodes * fabric.ranks_a_node, fabric.ranks // fabric.ranks_a_node
    ring_traffic = (1 - 1 / ranks) / (1 - 1 / fabric.ranks)
    ring_us = (nodes - before) * (RING_NETWORK_US + (fabric.ranks_a_node - 1) * RING_NVLINK_US)
    changes = {
        Call.ALL_GATHER: (ring_traffic, ring_us),
        Call.REDUCE_SCATTER: (ring_traffic, ring_us),
        Call.ALL_REDUCE: (ring_traffic, 2 * TREE_NETWORK_US * math.log2(nodes / before)),
        Call.ALL_TO_ALL: (
            (1 - 1 / nodes) / (1 - 1 / before),
            (ranks - fabric.ranks) * _message_us(),
        ),
    }
    curves = {call: curve.scaled(*changes[call]) for call, curve in fabric.curves.items()}
    return replace(fabric, ranks=ranks, curves=curves)


def _on_ethernet(nodes: int, ranks_a_node: int) -> Fabric:
    """Every GPU of a node is in one such communicator, and all of them send at once."""
    ranks = nodes * ranks_a_node

    def curve(latency: float, bytes_leaving_a_node: float) -> Curve:
        sizes = (1, 1024 * GIB)
        return Curve({at: latency + at * bytes_leaving_a_node / ETHERNET_RATE for at in sizes})

    ring = curve(
        (nodes - 1) * ETHERNET_MESSAGE_US + (ranks - nodes) * RING_NVLINK_US,
        (1 - 1 / ranks) * GPUS_A_NODE / ranks_a_node,
    )
    sends = curve((ranks - ranks_a_node) * ETHERNET_MESSAGE_US, (1 - 1 / nodes) * GPUS_A_NODE)
    return Fabric(ranks, ranks_a_node, _with_reductions(ring, sends), 4, 4)


MACHINES = {
    "h100-8": Machine("8 H100s on NVLink", (_H100_NODE,)),
    "h100-80": Machine("80 H100s, 400 Gb/s each", (_TEN_NODES, _H100_NODE, _ONE_RANK_EACH)),
    "h100-1024": Machine(
        "1,024 H100s, 400 Gb/s each",
        (_grown(_TEN_NODES, 128), _H100_NODE, _grown(_ONE_RANK_EACH, 128)),
    ),
    "rtx-8": pcie_node("8 RTX PRO 6000s on PCIe", 8, published.RTX_PRO_6000_NODE, (12, 0)),
    "ethernet-32": Machine(
        "4 nodes of 8 H100s, 100 Gb/s each",
        (_on_ethernet(4, GPUS_A_NODE), _H100_NODE, _on_ethernet(4, 1)),
    ),
    "l40s-4": pcie_node("4 L40S on PCIe", 4, published.L40S_NODE),
}

# The machine and the count of ranks that should give back each table.
PUBLISHED = (
    ("h100-8", 8, published.H100_NODE),
    ("rtx-8", 8, published.RTX_PRO_6000_NODE),
    ("l40s-4", 4, published.L40S_NODE),
    ("h100-80", 80, published.TEN_NODES),
    ("h100-80", 10, published.TEN_NODES_ONE_RANK_EACH),
)
