"""Microseconds that NCCL takes to move bytes."""

import math

from .call import Call, Collective
from .inputs import RINGS, TREES, Inputs, Protocol


def moving_us(size: float, gbps: float) -> float:
    return size / gbps / 1e3


def nccl_us(inputs: Inputs, call: Call) -> float:
    """One of NCCL's own collectives, by the fastest of its algorithms."""
    times = [_ring_us(inputs, call, protocol) for protocol in RINGS]
    if call.collective is Collective.ALL_REDUCE:
        if call.nodes > 1:
            times += [_tree_us(inputs, call, protocol) for protocol in TREES]
        elif inputs.switch_share > 0:
            # A GPU sends the switch its tensor to sum, and then its slice of the result.
            sent = call.size * (1 + 1 / call.ranks)
            rate = inputs.nvlink_gbps * inputs.switch_share
            times.append(inputs.switch_us + moving_us(sent, rate))
    return min(times)


def exchange_in_node_us(inputs: Inputs, peers: int, message: int) -> float:
    return inputs.nvlink_exchange_us + moving_us(peers * message, inputs.nvlink_gbps)


def exchange_among_nodes_us(inputs: Inputs, peers: int, message: int) -> float:
    each = inputs.message_us + moving_us(message, inputs.network_gbps)
    return inputs.network_exchange_us + peers * each


def _bus_gbps(inputs: Inputs, call: Call, protocol: Protocol) -> float:
    rate = inputs.nvlink_gbps
    if call.nodes > 1:
        # Of a node's rings, one leaves by each GPU's network port; the others use its NVLink.
        rate = call.team * min(inputs.network_gbps, rate / (call.team - 1))
    return min(rate * protocol.share, protocol.caps_gbps[min(call.nodes, 3) - 1])


def _ring_us(inputs: Inputs, call: Call, protocol: Protocol) -> float:
    near_hop = max(protocol.nvlink_hop_us, protocol.posting_us if call.nodes > 1 else 0)
    hops = (call.ranks - call.nodes) * near_hop + (call.nodes - 1) * protocol.network_hop_us
    sent = call.size * (call.ranks - 1) / call.ranks
    laps = 2 if call.collective is Collective.ALL_REDUCE else 1
    return protocol.start_us + laps * (hops + moving_us(sent, _bus_gbps(inputs, call, protocol)))


def _tree_us(inputs: Inputs, call: Call, protocol: Protocol) -> float:
    depth = math.floor(math.log2(call.nodes))
    hops = (call.team - 1) * protocol.nvlink_hop_us + depth * protocol.network_hop_us
    return protocol.start_us + 2 * (hops + moving_us(call.size, _bus_gbps(inputs, call, protocol)))
