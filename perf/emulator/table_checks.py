"""Whether the emulator, on this GPU, takes the times that were published."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import calls
import emulation
import published
import report
from fp8comm._compat.process_groups import HashStore
from machines import MACHINES, PUBLISHED
from published import GIB, MIB, Call, Table

TOLERANCE = 0.05


def _buffer(size: int, ranks: int) -> torch.Tensor:
    return torch.empty(size - size % (16 * ranks), dtype=torch.uint8, device="cuda")


def _check_table(results: report.Report, name: str, ranks: int, table: Table) -> None:
    errors = []
    with emulation.running(MACHINES[name], ranks):
        for call, points in table.items():
            for size, expected in points.items():
                count = max(1, min(20, int(2000 / expected)))
                taken = emulation.queued_us(calls.stock(call, _buffer(size, ranks)), count)
                errors.append(taken / expected - 1)
                cell = {"machine": name, "ranks": ranks, "call": call.label, "bytes": size}
                cell |= {"published_us": expected, "emulated_us": taken}
                results.figures.setdefault("tables", []).append(cell)
            row = "".join(f"{error:>+8.1%}" for error in errors[-len(points) :])
            results.say(f"{call.label:<16}{row}")
    label = f"largest error against the table of {name}, {ranks} ranks"
    results.judge(label, max(map(abs, errors)), "<=", TOLERANCE)


def _check_two_at_once(
    results: report.Report, where: str, expected: float, *gathers: tuple[int, int]
) -> None:
    """Each gather, of its ranks and bytes, has a communicator of its own."""
    make: Callable[..., Any] = dist.ProcessGroupNCCL
    with emulation.running(MACHINES["h100-80"]):
        backends = [make(HashStore(), 0, ranks) for ranks, _ in gathers]
        wholes = [_buffer(size, ranks) for ranks, size in gathers]

        def gather_both() -> None:
            works = [
                backend._allgather_base(whole, whole.chunk(backend.size())[0])
                for backend, whole in zip(backends, wholes, strict=True)
            ]
            for work in works:
                work.wait()

        gather_both()
        taken = emulation.queued_us(gather_both, 1)
        for backend in backends:
            backend.shutdown()
    label = f"error of two gathers at once {where}: {taken:.0f} for {expected:.0f} us"
    results.judge(label, abs(taken / expected - 1), "<=", TOLERANCE)


def run(results: report.Report) -> None:
    for name, ranks, table in PUBLISHED:
        with results.attempt(f"the table of {name}, {ranks} ranks"):
            _check_table(results, name, ranks, table)
        torch.cuda.empty_cache()
    on_node = published.H100_NODE[Call.ALL_GATHER][512 * MIB]
    on_network = published.TEN_NODES_ONE_RANK_EACH[Call.ALL_GATHER][256 * MIB]
    with results.attempt("two gathers at once"):
        _check_two_at_once(results, "on one link", 2 * on_node, (8, 512 * MIB), (8, 512 * MIB))
        _check_two_at_once(results, "on two links", on_network, (8, GIB), (10, 256 * MIB))
