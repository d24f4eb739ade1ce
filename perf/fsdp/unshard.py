"""Host time, GPU time and launches of an unshard and reshard: a Llama-3-8B block, rank 0 of 8."""

import cProfile
import gzip
import json
import pstats
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

import llama
import report
import traces
import training
from contenders import BARE, INTO_FLOAT8_LINEAR, OURS, PRECOMPUTED, STOCK, TORCHAO, Contender

RANKS = 8
LLAMA_3_8B = llama.Shape(width=4096, hidden=14336, heads=32, kv_heads=8, depth=1)
TINY = llama.Shape(width=256, hidden=1024, heads=2, kv_heads=2, depth=1)
PIECES = 256
BURST = 10
PROFILED = 7
AUTO = replace(BARE, name="fp8comm auto")
WHOLE = [STOCK, TORCHAO, PRECOMPUTED, AUTO, *OURS.values(), INTO_FLOAT8_LINEAR]
CUT = {c: replace(c, name=f"{c.name}, {PIECES} matrices") for c in (STOCK, OURS["block"])}


class CutBlock(nn.Module):
    """A block's norms, and as many weights as its matrices have in PIECES of them."""

    def __init__(self, block: nn.Module, width: int) -> None:
        super().__init__()
        rows = sum(p.numel() for p in block.parameters() if p.dim() > 1) // (PIECES * width)
        self.norms = nn.ParameterList(p for p in block.parameters() if p.dim() == 1)
        self.pieces = nn.ParameterList(torch.randn(rows, width) for _ in range(PIECES))


def cycle(block: FSDPModule) -> None:
    block.unshard()
    block.reshard()


def prepare(contender: Contender, shape: llama.Shape, mesh: DeviceMesh) -> FSDPModule:
    with torch.device(mesh.device_type):
        block: nn.Module = llama.Block(shape, length=1)
        if contender in CUT.values():
            block = CutBlock(block, shape.width)
    contender.shard(block, [], mesh)
    assert isinstance(block, FSDPModule)
    cycle(block)
    contender.after_update(block)
    cycle(block)
    return block


def fewest_bytes(contender: Contender, shape: llama.Shape) -> float:
    """Read the fp32 shards, write their message, read every rank's, and write the weights."""
    with torch.device("meta"):
        parameters = list(llama.Block(shape, length=1).parameters())
    total = 0.0
    for parameter in parameters:
        count, reads, wire, out = parameter.numel(), 1, 2.0, 2
        if parameter.dim() > 1:
            scale_bytes = {
                "tensor": 4 / count,
                "row": 4 / parameter.shape[1],
                "block": 4 / 128,
                "auto": 4 / 128,
                "tile": 4 / 128**2,
                "mx": 1 / 32,
            }
            wire = 1 + scale_bytes[str(contender.scaling)]
            reads = 2 if contender.scaling == "tensor" else 1
            out = 1 if contender.float8_linear else 2
        total += count * ((4 * reads + wire) / RANKS + wire + out)
    return total


def copy_rate(device_type: str, size: int) -> float:
    """Bytes read and written a microsecond, over so many copies that their launches are hidden."""
    copies = 50
    finish = torch.get_device_module(device_type).synchronize
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device_type)
    target = source.clone()
    seconds = []
    for _ in range(5):
        finish()
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        finish()
        seconds.append(time.perf_counter() - start)
    return 2 * size * copies / (statistics.median(seconds) * 1e6)


class Benchmark:
    def __init__(self, output: Path, tiny: bool) -> None:
        self.report = report.Report(output, tiny)
        self.shape, self.rounds = (TINY, 1) if tiny else (LLAMA_3_8B, 15)
        self.mesh = training.world_mesh("cpu" if tiny else "cuda")
        self.finish = torch.get_device_module(self.mesh.device_type).synchronize
        self.figures: dict[str, dict[str, Any]] = {}
        self.report.figures["contenders"] = self.figures
        self.blocks: dict[str, FSDPModule] = {}
        for contender in [*WHOLE, *CUT.values()]:
            with self.report.attempt(contender.name):
                self.blocks[contender.name] = prepare(contender, self.shape, self.mesh)

    def working(self) -> list[tuple[str, FSDPModule]]:
        return [item for item in self.blocks.items() if item[0] not in self.report.failures]

    def host_microseconds(self, block: FSDPModule) -> float:
        # An idle GPU cannot hold the host back.
        self.finish()
        start = time.perf_counter()
        cycle(block)
        return (time.perf_counter() - start) * 1e6

    def time_host(self) -> None:
        times: dict[str, list[float]] = {name: [] for name in self.blocks}
        for _ in range(self.rounds):
            for name, block in self.working():
                with self.report.attempt(name):
                    times[name] += [self.host_microseconds(block) for _ in range(BURST)]
        for name, _block in self.working():
            low, median, high = statistics.quantiles(times[name])
            self.figures[name] = {"host_us": median, "host_quartiles_us": [low, high]}

    def trace(self) -> list[traces.Event]:
        with torch.profiler.profile() as profiler:
            for _ in range(1 if self.report.tiny else PROFILED):
                for name, block in self.working():
                    with self.report.attempt(name), torch.profiler.record_function(name):
                        cycle(block)
                        self.finish()
        path = self.report.path.with_suffix(".trace.json.gz")
        profiler.export_chrome_trace(str(path))
        events: list[traces.Event] = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        return events

    def time_gpu(self) -> None:
        events = self.trace()
        for name, _block in self.working():
            found = sorted(traces.samples(events, name), key=lambda sample: sample.microseconds)
            median = found[len(found) // 2]
            if self.report.tiny:
                continue
            if not (median.launches and median.left_out):
                self.report.failures[name] = "the trace lacks its kernels or its gather's copies"
                continue
            self.figures[name] |= {
                "gpu_us": median.microseconds,
                "kernels": len(median.launches) - median.copies,
                "copies": median.copies,
                "left_out": median.left_out,
                "launches": median.launches,
            }

    def find_floors(self) -> None:
        rate = copy_rate(self.mesh.device_type, 1 << 20 if self.report.tiny else 512 << 20)
        for contender in WHOLE:
            if contender.scaling and contender.name in self.figures:
                moved = fewest_bytes(contender, self.shape)
                self.figures[contender.name] |= {"floor_bytes": moved, "floor_us": moved / rate}
        self.report.figures["copy_bytes_per_us"] = rate
        self.report.say(f"Copy rate: {rate / 1e3:,.0f} GB/s, read plus written.")

    def show_profile(self, name: str) -> None:
        calls = self.rounds * BURST
        with cProfile.Profile() as profile:
            for _ in range(calls):
                self.host_microseconds(self.blocks[name])
        print(f"\n{name}, {calls} times:")
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(25)

    def show_table(self) -> None:
        columns = ("host_us", "gpu_us", "floor_us", "kernels", "copies", "left_out")
        say = self.report.say
        say(f"\n{'':<30}" + "".join(f"{column.replace('_', ' '):>10}" for column in columns))
        for name, figures in self.figures.items():
            cells = (f"{figures[column]:.0f}" if column in figures else "-" for column in columns)
            say(f"{name:<30}" + "".join(f"{cell:>10}" for cell in cells))
        for name, figures in self.figures.items():
            if name.startswith("fp8comm") and figures.get("launches"):
                say(f"{name}:")
                for kernel, duration in figures["launches"]:
                    say(
                        f"{duration:>9.1f} us  {kernel.replace('(anonymous namespace)::', '')[:80]}"
                    )
        say()

    def judge(self) -> None:
        def ratio(label: str, ours: str, key: str, other: str, other_key: str, most: float) -> None:
            above = self.figures.get(ours, {}).get(key)
            below = self.figures.get(other, {}).get(other_key)
            if above is not None and below:
                self.report.judge(f"{ours}: {label}", above / below, "<=", most)

        for name in (contender.name for contender in WHOLE if contender.scaling):
            ratio("host / stock's", name, "host_us", STOCK.name, "host_us", 0.5)
            ratio("host / torchao precomputed's", name, "host_us", PRECOMPUTED.name, "host_us", 0.2)
            ratio("GPU / floor", name, "gpu_us", name, "floor_us", 1.15)
            ratio("GPU / stock's", name, "gpu_us", STOCK.name, "gpu_us", 1)
        whole, cut = OURS["block"].name, CUT[OURS["block"]].name
        ratio("host / that of block in e4m3", AUTO.name, "host_us", whole, "host_us", 1.05)
        ratio("GPU / that of block in e4m3", AUTO.name, "gpu_us", whole, "gpu_us", 1.05)
        ratio("kernels / the block's", cut, "kernels", whole, "kernels", 1)
        few, many = (self.figures.get(name, {}).get("copies") for name in (whole, cut))
        if few is not None and many is not None:
            self.report.say(f"{cut}: also {many} copies or memsets, where the block has {few}")


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument(
        "--cprofile", action="store_true", help="show where fp8comm's host time goes"
    )
    arguments = report.parse(parser)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    benchmark = Benchmark(arguments.output, arguments.tiny)
    results = benchmark.report
    device = "CPU" if arguments.tiny else torch.cuda.get_device_name()
    results.figures |= {"device": device, "shape": vars(benchmark.shape)}
    results.say(f"{device}, PyTorch {torch.__version__}: a block of {benchmark.shape}")
    results.say(f"Rank 0 of {RANKS} in a fake group, fp32 shards, bf16 weights; medians.")
    results.say("The fake gather's copies count in the host's time, and are left out of the GPU's.")
    benchmark.time_host()
    results.save()
    if arguments.cprofile:
        with results.attempt("cProfile"):
            benchmark.show_profile(AUTO.name)
    with results.attempt("floor"):
        benchmark.find_floors()
    # Last, since the profiler leaves launches slower.
    with results.attempt("GPU time"):
        benchmark.time_gpu()
    benchmark.show_table()
    benchmark.judge()
    dist.destroy_process_group()
    sys.exit(results.close())


if __name__ == "__main__":
    main()
