"""Runs rank.py in two processes, so that neither a crash nor a hang takes the report with it."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from fp8comm._doctor.report import Report
from fp8comm._extension import rebuild

_RANKS = (0, 1)
_RANK = ("-m", "fp8comm._doctor.rank")
_STEPS = ("casts", "collectives", "peer memory")
_LOG_LINES = 8
_OLD_DRIVER = f"update the driver, or install a CUDA toolkit no newer than it and {rebuild()}"
# The first of these words to appear in an error chooses the advice.
_MENDS = {
    "no kernel image": f"set CUDAARCHS to this GPU's architecture, as in 90, and {rebuild()}",
    "driver version is insufficient": _OLD_DRIVER,
    "unsupported toolchain": _OLD_DRIVER,
    "out of memory": "free some memory, or choose other GPUs with CUDA_VISIBLE_DEVICES",
    "busy or unavailable": "let two processes share the GPU: see `nvidia-smi -q -d COMPUTE`",
    "ArithmeticError": f"this build computes wrongly; without flags like -ffast-math, {rebuild()}",
    "no answer": "if the machine is busy, raise --timeout; NCCL_DEBUG=WARN makes NCCL say more",
    "NCCL": "run this again with NCCL_DEBUG=WARN, which makes NCCL name the cause",
    "gloo": "check that the loopback interface, lo, is up",
}


@dataclass
class _Outcome:
    passed: list[str]  # The word for each step that both ranks finished.
    error: str | None
    log: str  # Rank 0's.


def _wait(ranks: list[subprocess.Popen[bytes]], timeout: float) -> list[int | None]:
    """The exit statuses, once all have ended, one has failed or the time is up."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = [rank.poll() for rank in ranks]
        if None not in statuses or any(statuses) or time.monotonic() > deadline:
            return statuses
        time.sleep(0.05)


def _launch(device: str, timeout: float, folder: Path) -> list[int | None]:
    # Peer memory would otherwise take 512 MiB a rank.
    environment = os.environ | {"FP8COMM_CHUNK_BYTES": "4M", "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with ExitStack() as stack:
        ranks = []
        for rank in _RANKS:
            (folder / f"passed-{rank}").touch()
            process = subprocess.Popen(
                [sys.executable, *_RANK, device, str(rank), folder, str(timeout)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context((folder / f"log-{rank}").open("wb")),
                stderr=subprocess.STDOUT,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        return _wait(ranks, timeout)


def _error(statuses: list[int | None], logs: list[str], timeout: float) -> str | None:
    def tell(headline: str, rank: int) -> str:
        return "\n".join([headline, *logs[rank].strip().splitlines()[-_LOG_LINES:]])

    # Where one died of a signal, the other's error is only that it lost its peer.
    if failed := [(status, rank) for rank, status in enumerate(statuses) if status]:
        status, rank = min(failed)
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        return tell(f"rank {rank} ended with {cause}", rank)
    if None in statuses:
        return tell(f"no answer within {timeout:g} s", statuses.index(None))
    return None


def _run_ranks(device: str, timeout: float) -> _Outcome:
    with tempfile.TemporaryDirectory(prefix="fp8comm-") as name:
        folder = Path(name)
        statuses = _launch(device, timeout, folder)
        logs = [(folder / f"log-{rank}").read_text(errors="replace") for rank in _RANKS]
        passed = [(folder / f"passed-{rank}").read_text().split() for rank in _RANKS]
    return _Outcome(min(passed, key=len), _error(statuses, logs, timeout), logs[0])


def _mend(error: str) -> str:
    return next((mend for words, mend in _MENDS.items() if words in error), rebuild())


def _report_peer_memory(report: Report, outcome: _Outcome) -> None:
    name = _STEPS[-1]
    if outcome.error is None and outcome.passed[-1] == "ok":
        report.fact(name, "ok")
        return
    # Rank 0 says why on stderr.
    reasons = [line for line in outcome.log.splitlines() if line.startswith("fp8comm: ")]
    text = outcome.error or "\n".join(["it cannot run here", *reasons])
    if os.environ.get("FP8COMM_TRANSPORT") == "peer":
        report.failure(name, text, "unset FP8COMM_TRANSPORT")
    else:
        report.warning(name, text, "leave FP8COMM_TRANSPORT unset; nothing else needs it")


def run(report: Report, device: str, timeout: float) -> None:
    if device == "cpu":
        place = "the CPU, over Gloo"
    else:
        place = f"{'one GPU' if torch.cuda.device_count() == 1 else 'two GPUs'}, over NCCL"
    report.section(f"Self-test: 2 ranks on {place}")
    outcome = _run_ranks(device, timeout)
    for number, step in enumerate(_STEPS[:-1]):
        if number >= len(outcome.passed):
            error = outcome.error or "the ranks ended early"
            report.failure(step, error, _mend(error))
            return
        report.fact(step, "ok")
    _report_peer_memory(report, outcome)
