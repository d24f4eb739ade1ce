"""Rank processes that last a whole session, since starting PyTorch and NCCL takes seconds."""

import faulthandler
import functools
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import placement

SIZE = 4
SOAK_PERCENT = int(os.environ.get("FP8COMM_TEST_SOAK", "1"))
PATIENCE = 150 + 6 * SOAK_PERCENT
# Once a rank has failed, the others are probably waiting for it.
PATIENCE_AFTER_FAILURE = 5
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@dataclass(frozen=True)
class Members:
    """Stands for the group of the first `size` ranks, until the test reaches them."""

    size: int
    backend: str


def _connect(rank, store_path, bound):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    gpu = placement.take_gpu(rank, SIZE) if torch.cuda.is_available() else None
    assert "fp8comm" not in sys.modules, "the entry point alone must find the backend"
    dist.init_process_group(
        "fp8",
        store=dist.FileStore(store_path, SIZE),
        rank=rank,
        world_size=SIZE,
        timeout=timedelta(seconds=2 * PATIENCE),
        device_id=gpu if bound else None,
    )
    if bound and gpu is None:
        # PyTorch splits only a bound group, and 2.11 binds none to the CPU.
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    # Among several GPUs, "auto" would leave the tests' small models to PyTorch.
    importlib.import_module("fp8comm._topology").least_saving_among = lambda *_: 0


@functools.cache
def group_of(members):
    """All four ranks must ask for it, the first time."""
    if members == Members(SIZE, "fp8"):
        return dist.group.WORLD
    return dist.new_group(list(range(members.size)), backend=members.backend)


def _run(test, arguments):
    members = arguments["group"]
    group = group_of(members)
    if dist.get_rank() < members.size:
        test(**arguments | {"group": group})
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _serve(rank, store_path, bound, deterministic, pipe):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _connect(rank, store_path, bound)
    if deterministic:
        torch.use_deterministic_algorithms(True)
    while request := pipe.recv():
        try:
            _run(*request)
            pipe.send(None)
        # pytest's own failures are not Exceptions.
        except BaseException:
            pipe.send(traceback.format_exc())
    group_of.cache_clear()
    dist.destroy_process_group()


def print_stack(process):
    os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.1)


class Pool:
    """Four ranks whose default group has backend "fp8" and, if `bound`, a device_id."""

    def __init__(self, store_path, bound, all_deterministic):
        context = multiprocessing.get_context("spawn")
        self.broken = False
        self._pipes, self._processes = [], []
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            arguments = (rank, str(store_path), bound, all_deterministic or rank % 2 == 1, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, test, arguments):
        """Every failure, by rank. If a rank hangs or dies, all are killed."""
        for pipe in self._pipes:
            pipe.send((test, arguments))
        failures = {}
        pending = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline = time.monotonic() + PATIENCE
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure, self.broken = "The process died; see the captured stderr.", True
                if failure:
                    failures[rank] = failure
                    deadline = min(deadline, time.monotonic() + PATIENCE_AFTER_FAILURE)
        for rank in pending.values():
            failures[rank], self.broken = "No answer; its stack is in the captured stderr.", True
            print_stack(self._processes[rank])
        if self.broken:
            self._kill()
        return failures

    def dismiss(self):
        for pipe in self._pipes:
            pipe.send(None)

    def exit_codes(self):
        """After dismiss()."""
        deadline = time.monotonic() + PATIENCE
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                print_stack(process)
        self._kill()
        return [process.exitcode for process in self._processes]

    def _kill(self):
        for process in self._processes:
            process.kill()
            process.join()
