"""Time of a wire-bound export, beside full_tensor() and a cast for each weight. Use torchrun."""

import dataclasses
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8comm
import launch
import llama
import oracle
import placement
import report
from step import TINY, WIDE, parameters

Export = Callable[[nn.Module], Iterator[tuple[str, torch.Tensor]]]

# 1.6 billion parameters.
LARGE = dataclasses.replace(WIDE, depth=32)
# Its key and value projections have whole tiles.
SMALL = dataclasses.replace(TINY, kv_heads=2, vocabulary=384)


def gather_then_cast(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """What trainers do without fp8comm's export, though here the cast is one fused kernel."""
    for name, shard in model.state_dict().items():
        whole = shard.full_tensor()
        if name.startswith("blocks.") and whole.dim() == 2:
            scaled = fp8comm.quantize(whole, "tile")
            yield name, scaled.data
            yield f"{name}_scale_inv", scaled.scale
        else:
            yield name, whole


STOCK, OURS = "full_tensor() and a cast", "fp8comm.export.tensors"
CONTENDERS: dict[str, Export] = {STOCK: gather_then_cast, OURS: fp8comm.export.tensors}


def sharded(shape: llama.Shape, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        model = llama.Llama(shape, 1).bfloat16()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


def check_same_bits(model: nn.Module) -> None:
    """It also warms both up."""
    pairs = zip(*(export(model) for export in CONTENDERS.values()), strict=True)
    differing = [a for (a, x), (b, y) in pairs if a != b or oracle.differences(x, y)]
    if placement.over_ranks(len(differing)):
        raise ValueError(f"the exports differ; on this rank in {differing}")


def drain(export: Export, model: nn.Module) -> None:
    deque(export(model), maxlen=0)


def compare(results: report.Report, model: nn.Module, rounds: int, device_type: str) -> None:
    check_same_bits(model)
    results.say("Both give the same names, codes and scales.")
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, export in CONTENDERS.items():
            times[name].append(1e3 * placement.seconds(partial(drain, export, model), device_type))
    results.figures["ms"] = times
    results.say(f"\n{'export (ms)':<32}{'median':>10}{'fastest':>10}{'slowest':>10}")
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, taken in times.items():
        results.say(f"{name:<32}{medians[name]:>10.1f}{min(taken):>10.1f}{max(taken):>10.1f}")
    results.judge(f"speed-up over {STOCK}", medians[STOCK] / medians[OURS], ">=", 1.8)


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    shape, rounds = (SMALL, 2) if arguments.tiny else (LARGE, 5)
    device, results = launch.start(arguments)

    count = parameters(shape)
    results.figures |= {"shape": vars(shape), "parameters": count}
    results.say(f"{count:,} bf16 parameters: {shape}")
    results.say(f"{dist.get_world_size()} ranks, {rounds} exports; PyTorch {torch.__version__}")
    with results.attempt("export"):
        compare(results, sharded(shape, device), rounds, device.type)
    launch.end(results.close())


if __name__ == "__main__":
    main()
