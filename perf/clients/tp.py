"""The forward of a sequence-parallel feed-forward block that the wire bounds. Use torchrun."""

import os
import statistics
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

import fp8comm
import launch
import placement
import report
import training
from fp8comm.tp import PrepareFp8Input

STOCK, TORCHAO = "bf16", "torchao, Float8Linear"
OURS, DECODED, BY_BLOCK = "fp8comm, Float8Linear", "fp8comm, Linear", "fp8comm block, Linear"
LAYOUTS: dict[str, Any] = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}


def torchao_style(**layouts: Placement) -> ParallelStyle:
    from torchao.float8.float8_tensor_parallel import PrepareFloat8ModuleInput

    style: ParallelStyle = PrepareFloat8ModuleInput(**layouts)
    return style


# Each has a style, and Float8Linears or not. Only those that have them need torchao.
CONTENDERS: dict[str, tuple[Callable[..., ParallelStyle], bool]] = {
    STOCK: (PrepareModuleInput, False),
    TORCHAO: (torchao_style, True),
    OURS: (PrepareFp8Input, True),
    DECODED: (partial(PrepareFp8Input, recipe="tensor"), False),
    BY_BLOCK: (PrepareFp8Input, False),
}


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(width, hidden, bias=False, dtype=torch.bfloat16)
        self.down = nn.Linear(hidden, width, bias=False, dtype=torch.bfloat16)

    def forward(self, x: DTensor, only_gather: bool = False) -> torch.Tensor:
        result = x.to_local() if only_gather else self.down(F.silu(self.gate(x)) * self.up(x))
        arrived: torch.Tensor = result.wait() if hasattr(result, "wait") else result
        return arrived


def build(name: str, width: int, hidden: int, mesh: DeviceMesh) -> nn.Module:
    style, float8 = CONTENDERS[name]
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        block = FeedForward(width, hidden)
    columns, rows = ColwiseParallel, RowwiseParallel
    if float8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchao.float8 import float8_tensor_parallel as styles

        columns, rows = styles.Float8ColwiseParallel, styles.Float8RowwiseParallel
        config = Float8LinearConfig(emulate=mesh.device_type == "cpu")
        convert_to_float8_training(block, config=config)
    plan = {"gate": columns(), "up": columns(), "down": rows(output_layouts=Shard(1))}
    parallelize_module(block, mesh, plan, src_data_rank=None)
    return parallelize_module(block, mesh, style(**LAYOUTS))


def gather(block: nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    """What the block's linears get: values, or codes and a scale."""
    whole = block(x, only_gather=True)
    parts = [whole._data, whole._scale] if hasattr(whole, "_data") else [whole]
    return [part.wait() if hasattr(part, "wait") else part for part in parts]


def differing_bytes(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    pairs = zip(ours, theirs, strict=True)
    unequal = (a.flatten().view(torch.uint8) != b.flatten().view(torch.uint8) for a, b in pairs)
    return placement.over_ranks(sum(int(mask.sum()) for mask in unequal))


def count_work(results: report.Report, name: str, block: nn.Module, x: torch.Tensor) -> None:
    """Of one forward. The profiler sees the gathers and kernels, and stats() what they send."""
    before = fp8comm.stats()
    with torch.profiler.profile() as profile:
        placement.seconds(partial(block, x), x.device.type)
    after = fp8comm.stats()
    events = profile.events()
    assert events is not None
    names = [event.name for event in events]
    gathers = sum(each.startswith("c10d::") and "gather" in each for each in names)
    work = results.figures.setdefault("work", {})[name] = {
        "collectives": after["collectives"] - before["collectives"],
        "bytes_an_element": (after["wire_bytes"] - before["wire_bytes"]) / x.numel(),
        # One kernel both measures and casts. A scale that spans ranks is measured by itself first.
        "amax_and_cast_launches": sum("fp8comm" in each and "::pack<" in each for each in names),
        "decode_launches": sum("fp8comm" in each and "::unpack" in each for each in names),
    }
    counts = {"gathers": gathers}
    if x.is_cuda:
        # Each collective besides the gather shares what one launch has measured.
        counts["casts"] = work["amax_and_cast_launches"] - (work["collectives"] - 1)
    for what, count in counts.items():
        results.judge(f"{name}: {what} in a forward", count, "<=", 1)
        if count < 1:
            results.failures[f"{name}: {what}"] = "the profiler saw none"
    results.say("  " + ", ".join(f"{key}={value:.4g}" for key, value in work.items()))


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    tokens, width, hidden, rounds = (64, 64, 128, 2) if arguments.tiny else (32768, 4096, 14336, 5)
    device, meaning = placement.choose_device("cpu" if arguments.tiny else "cuda")
    # Gloo, which --tiny would use, moves no FP8 for torchao.
    backend = "fp8" if arguments.tiny else placement.backend(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=40))
    mesh = training.world_mesh(device.type)
    settings = {name: os.environ.get(name, "default") for name in placement.NCCL_TUNING}
    results = report.Report(arguments.output, arguments.tiny, dist.get_rank())
    results.figures |= {"setting": meaning, "nccl": settings, "ranks": mesh.size()}
    results.figures |= {"tokens": tokens, "width": width, "hidden": hidden}
    results.say(meaning)
    results.say(" ".join(f"{name}={value}" for name, value in settings.items()))
    results.say(f"{mesh.size()} ranks, [1, {tokens}, {width}] in bf16, hidden size {hidden}")

    torch.set_grad_enabled(False)
    blocks: dict[str, nn.Module] = {}
    for name in CONTENDERS:
        with results.attempt(name):
            blocks[name] = build(name, width, hidden, mesh)
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(1, tokens // mesh.size(), width, device=device, dtype=torch.bfloat16)

    calls: dict[tuple[str, str], Callable[[], object]] = {}
    for name, block in blocks.items():
        calls[name, "gather"] = partial(gather, block, x)
        calls[name, "forward"] = partial(block, x)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in calls}
    for _ in range(1 + rounds):
        for key, call in calls.items():
            times[key].append(1e3 * placement.seconds(call, device.type))
    # The first round connects and allocates.
    medians = {key: statistics.median(samples[1:]) for key, samples in times.items()}
    results.figures["ms"] = {": ".join(key): samples[1:] for key, samples in times.items()}
    results.say(f"\n{f'median of {rounds} (ms)':<32}{'gather':>10}{'forward':>10}")
    for name in blocks:
        results.say(f"{name:<32}{medians[name, 'gather']:>10.1f}{medians[name, 'forward']:>10.1f}")

    results.say()
    for name in filter(blocks.__contains__, (OURS, DECODED, BY_BLOCK)):
        speed_up = medians[STOCK, "gather"] / medians[name, "gather"]
        results.judge(f"{name}: the gather's speed-up over bf16", speed_up, ">=", 1.7)
        count_work(results, name, blocks[name], x)
    if {OURS, TORCHAO} <= blocks.keys():
        ours, theirs = ([*gather(blocks[name], x), blocks[name](x)] for name in (OURS, TORCHAO))
        wrong = differing_bytes(ours, theirs)
        results.judge("bytes of codes, scale and output unlike torchao's", wrong, "<=", 0)
    launch.end(results.close())


if __name__ == "__main__":
    main()
