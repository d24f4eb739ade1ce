"""What gatherer.cpp and reducer.cpp do to a chunk: kernels, each followed by a transfer."""

from dataclasses import dataclass

from .call import Call, Chunks, Collective
from .inputs import Inputs
from .wire import exchange_among_nodes_us, exchange_in_node_us, moving_us, nccl_us


@dataclass(frozen=True)
class Stage:
    memory_us: float  # The kernel's reads and writes.
    wire_us: float = 0  # Over NCCL. The last stage has no transfer.
    messages: int = 0  # Sends and receives, where the transfer is an all-to-all.


def stages_of(inputs: Inputs, call: Call, chunks: Chunks) -> list[Stage]:
    ranks, team, nodes = call.ranks, call.team, call.nodes
    slot, wide = chunks.slot, chunks.wide

    def memory_us(size: int, share: float) -> float:
        return moving_us(size, inputs.copy_gbps * share)

    gather_us = nccl_us(inputs, Call(Collective.ALL_GATHER, ranks, ranks * slot))
    decode = Stage(memory_us(ranks * (slot + wide), inputs.dequantize_share))
    if call.collective is Collective.ALL_GATHER:
        return [Stage(memory_us(wide + slot, inputs.quantize_share), gather_us), decode]

    # A rank sums one slice a node for its team, and reads its own terms of those unquantized.
    team_terms = wide + (team - 1) * slot
    stages = [
        Stage(
            memory_us((ranks - nodes) * (wide + slot), inputs.quantize_share),
            exchange_in_node_us(inputs, team - 1, nodes * slot),
            2 * (team - 1),
        )
    ]
    if nodes > 1:
        stages.append(
            Stage(
                memory_us((nodes - 1) * (team_terms + slot), inputs.requantize_share),
                exchange_among_nodes_us(inputs, nodes - 1, slot),
                2 * (nodes - 1),
            )
        )
    terms = team_terms + (nodes - 1) * slot
    if call.collective is Collective.REDUCE_SCATTER:
        return [*stages, Stage(memory_us(terms + wide, inputs.sum_share))]
    return [*stages, Stage(memory_us(terms + slot, inputs.requantize_share), gather_us), decode]
