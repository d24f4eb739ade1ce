"""What a run has found so far. The report and the JSON are made from this alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fp8comm._bench.cases import Case

# Seconds a call, by the bytes of the whole bf16 tensor, in rising order.
Curve = dict[int, float]


@dataclass(frozen=True)
class Environment:
    transport: str
    # Each rank's host and device.
    ranks: list[dict[str, str]]
    # Whether ranks share a GPU.
    wire_bound: bool
    versions: dict[str, str]
    variables: dict[str, str]

    @property
    def nodes(self) -> int:
        return len({rank["host"] for rank in self.ranks})

    @property
    def on_gpu(self) -> bool:
        return self.transport == "nccl"

    @property
    def caveat(self) -> str:
        if self.wire_bound:
            return (
                "Wire-bound: ranks that share a GPU talk over loopback. "
                "This says nothing about NVLink."
            )
        return "" if self.on_gpu else "Host memory: these timings are the CPU's."

    def incomparable(self, case: Case) -> str:
        """Why the case has no speed-up over its baseline, or ""."""
        if case.peer and self.wire_bound:
            return "ranks share a GPU, where NCCL goes through sockets and peer memory does not"
        return ""


class Call(NamedTuple):
    """The totals of one checked call, over all ranks."""

    wrong: int
    collectives: int
    peer_collectives: int
    original_bytes: int
    wire_bytes: int
    internode_bytes: int


class Row(NamedTuple):
    case: Case
    size: int
    seconds: float
    timed_calls: int
    checked: Call


@dataclass
class Results:
    # None until the ranks have met.
    environment: Environment | None = None
    # A rank's rate of bf16 matmuls, in operations a second.
    matmul_rate: float = 0
    rows: list[Row] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    has_wrong_bits: bool = False

    def fail_check(self, text: str) -> None:
        self.has_wrong_bits = True
        self.failures.append(text)

    def curves(self) -> dict[Case, Curve]:
        """Of the baselines, and of the cases that can be compared with them."""
        curves: dict[Case, Curve] = {}
        for row in self.rows:
            if self.environment and not self.environment.incomparable(row.case):
                curves.setdefault(row.case, {})[row.size] = row.seconds
        return curves
