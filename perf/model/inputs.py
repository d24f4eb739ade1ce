"""Every number that a prediction rests on, and where it comes from."""

import math
from dataclasses import dataclass, field


def _input(value: float, source: str, *, positive: bool = False) -> float:
    return field(default=value, metadata={"source": source, "positive": positive})


@dataclass(frozen=True)
class Inputs:
    """Rates are in GB/s one way, and shares are of the copy rate unless said."""

    copy_gbps: float = _input(2990, "measured: the copy rate", positive=True)
    quantize_share: float = _input(1.00, "measured: `block` from bf16", positive=True)
    dequantize_share: float = _input(0.97, "measured: `block` to bf16", positive=True)
    sum_share: float = _input(1.03, "measured: a sum of 8 ranks", positive=True)
    requantize_share: float = _input(0.98, "measured: that sum, quantized again", positive=True)
    host_call_us: float = _input(7.7, "measured: from gathers of 1 and 16 chunks")
    host_step_us: float = _input(
        20, "measured: a launch or transfer, as a third of a chunk there, stand-in wire included"
    )
    host_rank_us: float = _input(
        0.16, "measured for a part in a gather of 256 tensors; assumed for each rank of a transfer"
    )
    peer_call_us: float = _input(47, "measured on one GPU: a small peer gather of 4 threads")
    peer_round_us: float = _input(21, "measured there: a second round, less its kernel")
    nvlink_gbps: float = _input(360, "stated: a GPU's NVLink", positive=True)
    network_gbps: float = _input(50, "stated: 400 Gb/s a GPU", positive=True)
    chunk_mib: float = _input(256, "stated: the default of `FP8COMM_CHUNK_BYTES`", positive=True)
    switch_share: float = _input(
        0.85, "NCCL's tuner: NVLink's share when the switch sums; 0 if it cannot"
    )
    switch_us: float = _input(25, "NCCL's tuner: the latency of that sum")
    kernel_us: float = _input(3, "assumed: a kernel's time besides its bytes")
    nvlink_exchange_us: float = _input(
        12, "assumed: an all-to-all's latency in a node, as a Simple ring of one hop"
    )
    network_exchange_us: float = _input(22, "assumed: the same among nodes")
    message_us: float = _input(1, "assumed: each message to another node, on the wire")
    host_message_us: float = _input(0.5, "assumed: each send or receive, on the host")


@dataclass(frozen=True)
class Protocol:
    """A way for NCCL to move bytes, as its tuner (src/graph/tuning.cc) rates it on H100s."""

    name: str
    start_us: float
    nvlink_hop_us: float
    network_hop_us: float
    share: float  # Of the links' rate.
    posting_us: float = 0  # Once there are several nodes, no hop of a ring is shorter.
    caps_gbps: tuple[float, float, float] = (math.inf,) * 3  # On one node, two, and more.


_LL_CAPS = (141, 39, 20.4)  # With Intel hosts.
RINGS = (
    Protocol("ring, LL", 6.6, 0.6, 2.7, 0.5, 1, _LL_CAPS),
    Protocol("ring, LL128", 14, 1.9, 4, 0.92, 1),
    Protocol("ring, Simple", 8.4, 3.4, 14, 1, 3),
)
TREES = (
    Protocol("tree, LL", 6.8, 0.6, 5, 0.24, 0, _LL_CAPS),
    Protocol("tree, LL128", 14, 1.25, 8.5, 0.86),
    Protocol("tree, Simple", 8.4, 4, 14, 0.92),
)
