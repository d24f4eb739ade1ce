"""Checks the emulator, and times fp8comm beside bf16 on emulated machines. bench.sh runs it."""

import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import calls
import emulation
import fp8comm
import report
import step
import table_checks
import unshard
from contenders import BARE, NARROW, STOCK
from costs import Machine
from machines import MACHINES, pcie_node
from published import GIB, MIB, Call

BLOCKS = 4
STEP = "FSDP step"
# No step runs on 80 GPUs, whose shards would be uneven, or on 1,024.
TOKENS = {"h100-8": 8192, "h100-80": 0, "h100-1024": 0}
USUAL_TOKENS = 2048
STEP_ROUNDS, SLOW_MS = 5, 150
WITH_DDP = ("h100-8", "h100-1024")
SIZES = {"h100-1024": (GIB, 4 * GIB)}
USUAL_SIZES = (64 * MIB, GIB)
# By machine, work and contender, for sizes from 1 GiB.
TARGETS = {
    **{
        (name, call.label, BARE.name): 1.4
        for name in ("h100-8", "h100-80")
        for call in calls.COLLECTIVES[:2]
    },
    **{("h100-1024", call.label, BARE.name): 1.0 for call in calls.COLLECTIVES},
    **{(name, STEP, BARE.name): 1.7 for name in ("rtx-8", "ethernet-32")},
    **{(name, STEP, NARROW.name): 2.4 for name in ("rtx-8", "ethernet-32")},
    ("h100-8", STEP, BARE.name): 1.0,
}


class Bench:
    def __init__(self, results: report.Report) -> None:
        self.results, self.tiny = results, results.tiny
        self.device = torch.device("cpu" if self.tiny else "cuda")
        results.figures |= {"loopback": [], "rows": []}

    @contextmanager
    def on(self, machine: Machine) -> Iterator[None]:
        """Without a GPU, PyTorch's fake group stands in."""
        if not self.tiny:
            with emulation.running(machine):
                yield
            return
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def milliseconds(self, work: Callable[[], object]) -> float:
        """Of calls back to back, the host's time included. Slow work is timed only once."""
        finish = torch.get_device_module(self.device).synchronize

        def timed(count: int) -> float:
            finish()
            start = time.perf_counter()
            for _ in range(count):
                work()
            finish()
            return 1e3 * (time.perf_counter() - start) / count

        work()
        first = timed(1)
        if first > SLOW_MS:
            return first
        return statistics.median(timed(max(1, min(10, int(20 / first)))) for _ in range(3))

    def check_loopback(self, path: Path) -> None:
        real = json.loads(path.read_text())
        ranks = real["ranks"]
        table = {
            call: {int(size): time for size, time in real["bare_us"][call.label].items()}
            for call in Call
        }
        # All of loopback's traffic shares one link, and fp8comm takes its ranks for one node.
        with self.on(pcie_node("loopback", ranks, table)):
            whole = calls.random_tensor(real["bytes"], self.device)
            for call in calls.COLLECTIVES:
                measured = real["fp8_us"][call.label] / 1e3
                predicted = self.milliseconds(calls.ours(call, whole))
                cell = {"ranks": ranks, "call": call.label}
                self.results.figures["loopback"].append(
                    cell | {"measured_ms": measured, "emulated_ms": predicted}
                )
                times = f"{predicted:.1f} for {measured:.1f} ms"
                label = f"error on {ranks} real ranks, {call.label}: {times}"
                self.results.judge(label, abs(predicted / measured - 1), "<=", 0.1)

    def add_row(
        self, name: str, work: str, size: int, contender: str, times: tuple[float, float]
    ) -> None:
        """size: bytes, or for a step tokens. times: bf16's and the contender's."""
        row = {"machine": name, "title": MACHINES[name].title, "work": work, "size": size}
        row |= {"contender": contender, "bf16_ms": times[0], "ms": times[1]}
        self.results.figures["rows"].append(row)
        amount = f"{size} tokens" if work == STEP else f"{size // MIB} MiB"
        label = f"{name}, {work}, {amount}, {contender}: {times[0]:.2f} to {times[1]:.2f} ms"
        target = TARGETS.get((name, work, contender))
        if target and (work == STEP or size >= GIB):
            self.results.judge(label, times[0] / times[1], ">=", target)
        else:
            self.results.say(f"{label:<72}{times[0] / times[1]:>8.3f}")

    def time_collective(self, name: str, call: Call, size: int) -> None:
        whole = calls.random_tensor(size // 4096 if self.tiny else size, self.device)
        ours = calls.ours(call, whole)
        times = self.milliseconds(calls.stock(call, whole)), self.milliseconds(ours)
        self.check_values(call, whole, ours())
        self.add_row(name, call.label, size, BARE.name, times)

    @staticmethod
    def check_values(call: Call, whole: torch.Tensor, result: torch.Tensor) -> None:
        """Every rank's shard is an echo of rank 0's, so the last must have arrived as that."""
        if call is Call.ALL_GATHER:
            for gathered in (whole, result):
                last = gathered.chunk(dist.get_world_size())[-1]
                if not torch.allclose(last, whole[: len(last)], rtol=0.07, atol=0.01):
                    raise ArithmeticError("the last shard is not the one that was sent")
        if not result.sum().isfinite():
            raise FloatingPointError("the result is not finite")

    def time_steps(self, name: str, tokens: int) -> None:
        shape = step.TINY if self.tiny else replace(unshard.LLAMA_3_8B, depth=BLOCKS)
        assert dist.group.WORLD is not None
        # DTensor's caches must not take the mesh of an earlier group for this one.
        axis = f"after {len(self.results.figures['rows'])} rows"
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type, mesh_dim_names=(axis,))
        jobs = [
            step.Job(c, shape, 16 if self.tiny else tokens, mesh) for c in (STOCK, BARE, NARROW)
        ]
        # In turns, since steps that compute bounds differ by less than the GPU's clock drifts.
        rounds = [[self.milliseconds(job.step) for job in jobs]]
        while len(rounds) < STEP_ROUNDS and rounds[0][0] < SLOW_MS:
            rounds.append([self.milliseconds(job.step) for job in jobs])
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for job, taken in zip(jobs, times, strict=True):
            if not job.loss.isfinite():
                raise FloatingPointError(f"the loss of {job.contender.name} is not finite")
            if job.contender is not STOCK:
                self.add_row(name, STEP, tokens, job.contender.name, (times[0], taken))
        del jobs, job
        gc.collect()

    def time_ddp(self, name: str, size: int) -> None:
        """What "auto" makes of one bucket of `size` bytes. The model computes next to nothing."""
        rows = size // (2 * calls.COLUMNS)
        batch = torch.randn(16, calls.COLUMNS, dtype=torch.bfloat16, device=self.device)

        def timed(enables: bool) -> float:
            linear = nn.Linear(calls.COLUMNS, rows, False, self.device, batch.dtype)
            model = DistributedDataParallel(linear, init_sync=False, gradient_as_bucket_view=True)
            if enables:
                fp8comm.ddp.enable(model)

            def run() -> None:
                model.zero_grad()
                model(batch).sum().backward()

            run()  # The next one lays out the buckets anew.
            return self.milliseconds(run)

        self.add_row(name, "DDP step", size, BARE.name, (timed(False), timed(True)))
        if "no_gain" in fp8comm.stats(dist.group.WORLD)["fallbacks"]:
            self.results.say("  That bucket was too small to pay, and travelled wide.")

    def time_machine(self, name: str) -> None:
        machine, tokens = MACHINES[name], TOKENS.get(name, USUAL_TOKENS)
        with self.results.attempt(f"{name}, collectives"), self.on(machine):
            for size in SIZES.get(name, USUAL_SIZES):
                for call in calls.COLLECTIVES:
                    self.time_collective(name, call, size)
        # DDP cannot run on the fake group.
        if name in WITH_DDP and not self.tiny:
            with self.results.attempt(f"{name}, DDP"), self.on(machine):
                self.time_ddp(name, GIB)
        if tokens:
            with self.results.attempt(f"{name}, {STEP}"), self.on(machine):
                self.time_steps(name, tokens)
        self.results.save()


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument("--machines", nargs="*", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--no-tables", action="store_true", help="leave out the check against them")
    parser.add_argument(
        "--loopback", nargs="*", type=Path, default=[], help="loopback.py's results"
    )
    arguments = report.parse(parser)
    if not arguments.tiny and not emulation.is_preloaded():
        parser.error("libfp8comm_emulator.so is not in LD_PRELOAD; bench.sh puts it there")
    results = report.Report(arguments.output, arguments.tiny)
    bench = Bench(results)

    if not arguments.tiny:
        results.figures |= {"gpu": torch.cuda.get_device_name(), "launch_us": emulation.launch_us()}
        results.say(
            f"Emulated: the links are modelled, and all else runs on one {results.figures['gpu']}."
        )
        if not arguments.no_tables:
            table_checks.run(results)
    for path in arguments.loopback:
        with results.attempt(path.name):
            bench.check_loopback(path)
    results.save()
    for name in arguments.machines:
        bench.time_machine(name)
    raise SystemExit(results.close())


if __name__ == "__main__":
    main()
