"""Microseconds that an FP8 call takes on each transport, in a run of calls back to back."""

from collections.abc import Callable, Sequence

from .call import Call, cut
from .inputs import Inputs
from .stages import Stage, stages_of
from .wire import moving_us, nccl_us

Transport = Callable[[Inputs, Call], float]


def pipeline_us(stages: Sequence[Stage], chunks: int, kernel_us: float) -> float:
    """Follows pipeline.hpp: two chunks in step, kernels on one stream and transfers on another."""
    kernels = wire = 0.0
    for first in range(0, chunks, 2):
        arrivals = [0.0] * min(2, chunks - first)
        for stage in stages:
            for lane, arrival in enumerate(arrivals):
                kernels = max(kernels, arrival) + kernel_us + stage.memory_us
                if stage.wire_us:
                    arrivals[lane] = wire = max(wire, kernels) + stage.wire_us
    return kernels


def host_us(inputs: Inputs, call: Call) -> float:
    """The time to plan a call over NCCL and put it on its streams."""
    chunks = cut(call, inputs.chunk_mib)
    stages = stages_of(inputs, call, chunks)
    transfers = len(stages) - 1
    return inputs.host_call_us + chunks.count * (
        (len(stages) + transfers) * inputs.host_step_us
        + transfers * call.ranks * inputs.host_rank_us
        + sum(stage.messages for stage in stages) * inputs.host_message_us
    )


def over_nccl_us(inputs: Inputs, call: Call) -> float:
    """The host runs ahead of the GPU, so the slower of the two sets the pace."""
    chunks = cut(call, inputs.chunk_mib)
    gpu_us = pipeline_us(stages_of(inputs, call, chunks), chunks.count, inputs.kernel_us)
    return max(gpu_us, host_us(inputs, call))


def over_peer_us(inputs: Inputs, call: Call) -> float:
    """After the cast, each kernel waits for a round of signals and then reads over the link."""
    if call.nodes > 1:
        raise ValueError(f"the peer transport takes one node, not {call.nodes}")
    chunks = cut(call, inputs.chunk_mib)
    cast, *readers = stages_of(inputs, call, chunks)
    link_us = moving_us((call.ranks - 1) * chunks.slot, inputs.nvlink_gbps)
    bytes_us = cast.memory_us + sum(max(reader.memory_us, link_us) for reader in readers)
    # A small call already holds one cast, one round with its reader, and the closing kernel.
    more_rounds = chunks.count * len(readers) - 1
    more_kernels = more_rounds + chunks.count - 1
    return (
        inputs.peer_call_us
        + chunks.count * bytes_us
        + more_rounds * inputs.peer_round_us
        + more_kernels * inputs.kernel_us
    )


def speed_up(inputs: Inputs, call: Call, transport: Transport) -> float:
    return nccl_us(inputs, call) / transport(inputs, call)
