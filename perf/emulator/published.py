"""Published timings of nccl-tests."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Call(IntEnum):
    ALL_GATHER = 0
    REDUCE_SCATTER = 1
    ALL_REDUCE = 2
    ALL_TO_ALL = 3

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


# Microseconds, by the bytes of the whole buffer.
Table = Mapping[Call, Mapping[int, float]]


def _table(sizes: Sequence[int], rows: Mapping[Call, Sequence[float]]) -> Table:
    return {call: dict(zip(sizes, row, strict=True)) for call, row in rows.items()}


_NODE_SIZES = (512, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, 512 * MIB)
_CLUSTER_SIZES = (32 * MIB, 64 * MIB, 128 * MIB, 256 * MIB, GIB, 4 * GIB, 16 * GIB)

# From NVIDIA's ai-dynamo/aiconfigurator (nccl_perf.parquet, commit 095f58a): NCCL 2.29.2, or 2.27.3
# on the L40S. The nodes have 8 GPUs on NVLink, 8 on PCIe and 4 on PCIe.
H100_NODE = _table(
    _NODE_SIZES,
    {
        Call.ALL_GATHER: (10.1, 13.1, 17.1, 33.4, 68.9, 208, 729, 1402),
        Call.REDUCE_SCATTER: (10.2, 11.7, 14.6, 29.9, 69.7, 201, 722, 1399),
        Call.ALL_REDUCE: (15.6, 18.7, 25.4, 50.5, 122, 325, 1092, 2111),
        Call.ALL_TO_ALL: (7.4, 8.7, 15.6, 26.2, 75.7, 221, 764, 1490),
    },
)
RTX_PRO_6000_NODE = _table(
    _NODE_SIZES,
    {
        Call.ALL_GATHER: (14.2, 19.1, 75.3, 183, 655, 2590, 10275, 20405),
        Call.REDUCE_SCATTER: (14.7, 18.8, 72.0, 177, 647, 2536, 10161, 19947),
        Call.ALL_REDUCE: (24.6, 34.2, 132, 345, 1248, 4927, 23159, 38073),
        Call.ALL_TO_ALL: (9.5, 26.4, 77.9, 260, 986, 3807, 12769, 25503),
    },
)
L40S_NODE = _table(
    _NODE_SIZES,
    {
        Call.ALL_GATHER: (8.6, 21.0, 155, 674, 2647, 10622, 42720, 84965),
        Call.REDUCE_SCATTER: (8.5, 23.2, 152, 644, 2598, 10379, 41142, 80987),
        Call.ALL_REDUCE: (11.9, 32.2, 268, 1235, 4922, 19699, 78355, 156034),
        Call.ALL_TO_ALL: (9.5, 29.9, 186, 698, 2691, 10907, 44168, 88647),
    },
)

# From xxrjun/nccl-tests-cluster (commit 455de4f, run 20260129-180219): NCCL 2.29.2, on nodes of
# 8 H100s with about 400 Gb/s a GPU.
TEN_NODES = _table(
    _CLUSTER_SIZES,
    {
        Call.ALL_GATHER: (682, 737, 841, 1766, 4001, 13541, 52314),
        Call.REDUCE_SCATTER: (689, 886, 1059, 1821, 3787, 13502, 52459),
        Call.ALL_REDUCE: (799, 940, 1251, 1889, 6149, 27023, 105854),
        Call.ALL_TO_ALL: (970, 1662, 2945, 5335, 21160, 84158, 336737),
    },
)
TEN_NODES_ONE_RANK_EACH = _table(
    _CLUSTER_SIZES,
    {
        Call.ALL_GATHER: (722, 1329, 2607, 5218, 20609, 81539, 321112),
        Call.ALL_TO_ALL: (793, 1441, 2795, 5483, 21625, 86309, 346210),
    },
)
