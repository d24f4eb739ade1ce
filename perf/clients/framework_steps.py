"""Time of a wire-bound step of torchtitan and of transformers, with and without FP8COMM_ENABLE=1.

Each job has two processes of its own. The jobs start together, and then take turns to step.
"""

import math
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any

import torch

import framework_rank
import placement
import report

TARGETS = {"torchtitan": 1.7, "transformers": 1.55}
STOCK, OURS = "stock", "FP8COMM_ENABLE=1"
RANKS, PATIENCE = 2, 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
    return port


@contextmanager
def started(workload: str, tiny: bool, variables: dict[str, str]) -> Iterator[Connection]:
    """Yields the pipe to a new rank."""
    ours, theirs = Pipe()
    with TemporaryDirectory() as folder:
        arguments = [workload, str(theirs.fileno()), folder, *["--tiny"] * tiny]
        rank = subprocess.Popen(
            [sys.executable, framework_rank.__file__, *arguments],
            env=os.environ | variables | {"HF_DATASETS_CACHE": folder, "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        try:
            yield ours
        finally:
            with suppress(subprocess.TimeoutExpired):
                rank.wait(5)
            rank.kill()
            rank.wait()


class Job:
    def __init__(self, stack: ExitStack, workload: str, contender: str, tiny: bool) -> None:
        variables = {
            "FP8COMM_ENABLE": "1" if contender == OURS else "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(RANKS),
            "LOCAL_WORLD_SIZE": str(RANKS),
        }
        self._pipes = [
            stack.enter_context(started(workload, tiny, variables | {"RANK": r, "LOCAL_RANK": r}))
            for r in map(str, range(RANKS))
        ]
        self.times: list[float] = []
        self.losses: list[float] = []

    def answers(self) -> list[Any]:
        if not all(pipe.poll(PATIENCE) for pipe in self._pipes):
            raise TimeoutError(f"a rank has not answered in {PATIENCE} s")
        return [pipe.recv() for pipe in self._pipes]

    def step(self) -> None:
        start = time.perf_counter()
        for pipe in self._pipes:
            pipe.send(True)
        self.losses.append(statistics.mean(self.answers()))
        self.times.append(1e3 * (time.perf_counter() - start))
        if not math.isfinite(self.losses[-1]):
            raise FloatingPointError("the loss is not finite")

    def dismiss(self) -> None:
        for pipe in self._pipes:
            with suppress(OSError):
                pipe.send(False)


def compare(results: report.Report, workload: str, jobs: dict[str, Job], rounds: int) -> None:
    for _ in range(rounds):
        for job in jobs.values():
            job.step()
    times = {name: job.times for name, job in jobs.items()}
    losses = {name: job.losses for name, job in jobs.items()}
    results.figures[workload] |= {"step_ms": times, "losses": losses}
    last_losses = {name: each[-1] for name, each in losses.items()}
    medians = results.step_times(f"{workload} {version(workload)}", times, last_losses)
    if losses[STOCK] == losses[OURS]:
        raise RuntimeError("the losses are the same, so nothing was rounded")
    speed_up = medians[STOCK] / medians[OURS]
    results.judge(f"speed-up of {workload}'s step", speed_up, ">=", TARGETS[workload])


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    tiny, results = arguments.tiny, report.Report(arguments.output, arguments.tiny)
    settings = {name: os.environ.get(name, "default") for name in placement.NCCL_TUNING}
    results.figures["nccl"] = settings
    results.say(" ".join(f"{name}={value}" for name, value in settings.items()))
    results.say(f"{RANKS} ranks, with a sequence each; PyTorch {torch.__version__}, eager")
    with ExitStack() as stack:
        jobs = {}
        for workload in TARGETS:
            if not find_spec(workload) or (tiny and workload == "torchtitan"):
                results.say(
                    f"Skipped: {workload}, which {'needs a GPU' if tiny else 'is missing'}."
                )
                continue
            jobs[workload] = {name: Job(stack, workload, name, tiny) for name in (STOCK, OURS)}
        # All are dismissed before any is waited for.
        for pair in jobs.values():
            for job in pair.values():
                stack.callback(job.dismiss)
        # No step is timed while a job is still starting.
        for workload, pair in jobs.items():
            with results.attempt(workload):
                pair[STOCK].answers()
                meaning, parameters = pair[OURS].answers()[0]
                results.figures[workload] = {"setting": meaning, "parameters": parameters}
                results.say(f"{workload}: {parameters:,} parameters. {meaning}")
        for workload, pair in jobs.items():
            if workload not in results.failures:
                with results.attempt(workload):
                    compare(results, workload, pair, 2 if tiny else 5)
                results.save()
    sys.exit(results.close())


if __name__ == "__main__":
    main()
