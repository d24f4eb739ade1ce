"""Two processes, of which rank 1 is lost to a real signal while rank 0 goes on making calls.

Each way into fp8comm has a group of its own, so that one loss serves them all.
"""

import faulthandler
import multiprocessing
import os
import resource
import signal
import threading
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm
import placement
from pool import LOOPBACK, print_stack

PATIENCE_TO_START = 120
PATIENCE = 20
PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "fp8comm", "pytest"]


# Each of these is collective. It returns a call for rank 0 to make, whose result needs rank 1.


def ones(device):
    return torch.ones(8, 256, device=device)


def gather(group, device):
    return lambda: fp8comm.all_gather(ones(device), group=group)[8:]


def reduce_async(group, device):
    def call():
        total, work = fp8comm.all_reduce(ones(device), group=group, async_op=True)
        work.wait()
        return total

    return call


def reduce_on_a_link(group, device):
    """Equal slices would take the group's own communicator."""
    return lambda: fp8comm.reduce_scatter(ones(device), sizes=[5, 3], group=group)


def compress(group, device, async_op=False):
    def call():
        x = ones(device)
        with fp8comm.compress(group=group, min_bytes=0):
            if work := dist.all_reduce(x, group=group, async_op=async_op):
                work.wait()
        return x

    return call


def compress_async(group, device):
    return compress(group, device, async_op=True)


class Gain(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(32, 256, device=device))

    def forward(self, factor):
        return (self.weight * factor).sum()


def sharded(group, device):
    model = fully_shard(Gain(device), mesh=DeviceMesh.from_group(group, device))
    # Among several GPUs, "auto" would leave so small a model to PyTorch.
    fp8comm.fsdp.enable(model, weights="block", grads="block")
    return model


def fsdp_forward(group, device):
    model = sharded(group, device)
    return lambda: model(2.0).detach()


def fsdp_backward(group, device):
    model = sharded(group, device)
    weight, loss = model.weight, model(2.0)

    def call():
        loss.backward()
        return weight.grad.to_local()

    return call


def ddp_backward(group, device):
    model = DistributedDataParallel(Gain(device), process_group=group)
    fp8comm.ddp.enable(model, grads="block")
    loss = model(2.0)

    def call():
        loss.backward()
        return model.module.weight.grad

    return call


WAYS = (
    gather,
    reduce_async,
    reduce_on_a_link,
    compress,
    compress_async,
    fsdp_forward,
    fsdp_backward,
    ddp_backward,
)
ON_OUR_BACKEND = (gather, compress, compress_async, fsdp_forward)


@dataclass(frozen=True)
class Case:
    name: str
    device: str
    # None lets rank 1 live on, and skip the calls.
    loss: signal.Signals | None
    timeout: float
    environment: dict[str, str] = field(default_factory=dict)
    ways: tuple = WAYS
    # Rank 0 aborts the group from another thread, in place of a timeout.
    aborts: bool = False

    @property
    def by_peers(self):
        return self.environment.get("FP8COMM_TRANSPORT") == "peer"


@dataclass(frozen=True)
class Outcome:
    seconds: float
    # The error's type and message, or else "NaN" or "data" and what was returned.
    kind: str
    text: str


@dataclass
class Report:
    """Of rank 0. `outcomes` has, by way, those of the call and of a later one."""

    outcomes: dict[str, tuple[Outcome, Outcome]] = field(default_factory=dict)
    exit_code: int | None = None
    trouble: str = ""
    logs: str = ""

    def __str__(self):
        lines = [f"{way}: {outcome}" for way, both in self.outcomes.items() for outcome in both]
        return "\n".join([self.trouble, *lines, f"exit code {self.exit_code}", self.logs])


def _settle(device):
    """Polls, since a blocking CUDA call can hold up the thread that is to end the wait."""
    if device == "cuda":
        queued = torch.cuda.current_stream().record_event()
        while not queued.query():
            time.sleep(0.005)


def _outcome(call, device):
    start = time.monotonic()
    try:
        result = call()
    except Exception as error:
        traceback.print_exc()
        return Outcome(time.monotonic() - start, type(error).__name__, str(error))
    _settle(device)
    seconds, values = time.monotonic() - start, result.cpu()
    text = f"{int(values.isnan().sum())} NaN in {values.numel()}"
    return Outcome(seconds, "NaN" if values.isnan().all() else "data", text)


def _prepare(case, way):
    device, short = case.device, timedelta(seconds=case.timeout)
    backend = "fp8" if way in ON_OUR_BACKEND else "nccl" if device == "cuda" else "gloo"
    group = dist.new_group(backend=backend, timeout=timedelta(seconds=PATIENCE_TO_START))
    # It connects, and loads the kernels, while the timeout is long.
    outcome = _outcome(way(group, device), device)
    assert outcome.text.startswith("0 NaN"), f"with both ranks, {way.__name__} gave {outcome}"
    dist.barrier()
    call = way(group, device)
    _settle(device)
    if not case.aborts:
        group.set_timeout(short)
    later = call if way in (compress, compress_async) else gather(group, device)
    return group, call, later


def _live(case, rank, folder, pipe):
    log = os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    for name in [name for name in os.environ if name.startswith("TORCH_NCCL_")]:
        del os.environ[name]
    os.environ.update(LOOPBACK | case.environment)
    torch.set_num_threads(1)
    if case.device == "cuda":
        placement.take_gpu(rank, 2)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    prepared = {way.__name__: _prepare(case, way) for way in case.ways}
    pipe.send("ready")
    pipe.recv()
    for name, (group, call, later) in prepared.items():
        abort = threading.Timer(case.timeout, group.abort)
        if case.aborts:
            abort.start()
        first = _outcome(call, case.device)
        if case.aborts:
            abort.join()
        pipe.send((name, (first, _outcome(later, case.device))))
        # NCCL's abort is under the timeout too.
        group.set_timeout(timedelta(seconds=PATIENCE))
        if case.device == "cuda" and (case.by_peers or case.loss == signal.SIGKILL):
            # NCCL's orderly shutdown may wait for the other rank, or raise that it has gone.
            group.abort()
        # It waits for the watchdog's abort, which must not meet the next call's kernel.
        dist.destroy_process_group(group)
    dist.destroy_process_group()


def _receive(pipe, patience, what):
    if not pipe.poll(patience):
        raise TimeoutError(f"no word for {patience} s {what}")
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise EOFError(f"the process ended {what}") from None


def _direct(case, processes, pipes, report):
    for rank, pipe in enumerate(pipes):
        _receive(pipe, PATIENCE_TO_START, f"before rank {rank} was ready")
    if case.loss is not None:
        os.kill(processes[1].pid, case.loss)
        # A signal takes a moment to reach every thread.
        time.sleep(0.1)
    pipes[0].send("go")
    for way in case.ways:
        name, outcomes = _receive(pipes[0], PATIENCE, f"in {way.__name__}")
        report.outcomes[name] = outcomes
    processes[0].join(PATIENCE)
    if processes[0].is_alive():
        raise TimeoutError("rank 0 is stuck in destroy_process_group, or at exit")


def run(case, folder):
    """Ends both processes, whatever they do. Several cases may run at once, in threads."""
    # A fork saves seconds of imports, but one of those may have touched CUDA, which then fails.
    context = multiprocessing.get_context("spawn" if case.device == "cuda" else "forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    processes, pipes, report = [], [], Report()
    try:
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_live, args=(case, rank, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        _direct(case, processes, pipes, report)
    except (TimeoutError, EOFError) as error:
        report.trouble = str(error)
        if isinstance(error, EOFError):
            processes[0].join(2)
        for process in filter(lambda process: process.is_alive(), processes):
            print_stack(process)
    finally:
        for process in processes:
            process.kill()
            process.join()
    report.exit_code = processes[0].exitcode
    logs = sorted(folder.glob("*.log"))
    report.logs = "\n".join(f"--- {log}\n{log.read_text(errors='replace')[-5000:]}" for log in logs)
    return report
