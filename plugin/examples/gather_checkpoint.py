"""Shards a checkpoint's matrices by rows, gathers them in FP8 and in bf16, and compares the two.

    torchrun --nproc-per-node 2 gather_checkpoint.py openai-community/gpt2

Exits with 1 if any element of any rank differs from the oracle.
"""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

import checkpoints
import fp8comm
import oracle
import placement
from placement import over_ranks

# Newer versions of PyTorch deprecate the older name.
gather_plain = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Shard:
    """This rank's rows of a matrix, in bf16, cut as FSDP cuts them."""

    def __init__(self, whole: torch.Tensor, device: torch.device) -> None:
        rows, ranks, rank = len(whole), dist.get_world_size(), dist.get_rank()
        most = math.ceil(rows / ranks)
        self.sizes = [max(0, min(most, rows - r * most)) for r in range(ranks)]
        # PyTorch's gather takes only equal shards.
        self.padded = torch.zeros(most, *whole.shape[1:], dtype=torch.bfloat16, device=device)
        self.rows = self.padded[: self.sizes[rank]]
        self.rows.copy_(whole.split(self.sizes)[rank])

    def gather_fp8(self, scaling: str) -> torch.Tensor:
        return fp8comm.all_gather(self.rows, scaling, sizes=self.sizes)

    def gather_bf16(self) -> torch.Tensor:
        whole = self.padded.new_empty(len(self.padded) * len(self.sizes), *self.padded.shape[1:])
        gather_plain(whole, self.padded)
        return whole[: sum(self.sizes)]


@dataclass
class Model:
    """Shards that have been gathered once each way, and what that showed."""

    shards: list[Shard] = field(default_factory=list)
    elements: int = 0
    left_out: int = 0
    wrong: int = 0
    squares: float = 0
    squared_bf16_error: float = 0
    squared_fp8_error: float = 0

    def add(self, name: str, weight: torch.Tensor, scaling: str, device: torch.device) -> None:
        shard = Shard(weight, device)
        self.shards.append(shard)
        self.elements += weight.numel()

        bf16, fp8 = shard.gather_bf16().cpu(), shard.gather_fp8(scaling).cpu()
        whole = weight.bfloat16()
        wrong = oracle.differences(fp8, oracle.round_trip(whole, scaling))
        wrong += oracle.differences(bf16, whole)
        if wrong:
            print(f"rank {dist.get_rank()}: {wrong:,} elements of {name} differ", file=sys.stderr)
        self.wrong += wrong

        exact = weight.float()
        self.squares += float(exact.square().sum())
        self.squared_bf16_error += float((bf16 - exact).square_().sum())
        self.squared_fp8_error += float((fp8 - exact).square_().sum())

    def error(self, squared_error: float) -> float:
        return math.sqrt(squared_error / self.squares) if self.squares else 0


def load(weights: checkpoints.Weights, scaling: str, device: torch.device) -> Model:
    model = Model()
    for name, weight in weights:
        is_wide = weight.is_floating_point() and weight.element_size() > 1
        if is_wide and weight.dim() > 1 and len(weight) > 1 and weight.numel() > 0:
            model.add(name, weight, scaling, device)
        else:
            model.left_out += 1
    if not model.shards:
        raise checkpoints.CheckpointError("the checkpoint has no matrix of 16-bit or wider floats")
    return model


def seconds(gather: Callable[[Shard], torch.Tensor], model: Model, device: torch.device) -> float:
    def one_pass() -> None:
        for shard in model.shards:
            gather(shard)

    return placement.seconds(one_pass, device.type)


def compare(arguments: argparse.Namespace, device: torch.device, meaning: str) -> bool:
    source, scaling = arguments.checkpoint, arguments.recipe
    weights = checkpoints.read(checkpoints.locate(source)) if source else checkpoints.synthetic()
    model = load(weights, scaling, device)
    wrong = int(over_ranks(model.wrong))
    sent = fp8comm.stats()
    bf16_bytes, fp8_bytes = over_ranks(sent["original_bytes"]), over_ranks(sent["wire_bytes"])

    # Taking turns spreads any drift of the machine over both.
    bf16_times, fp8_times = [], []
    for _ in range(arguments.repeats):
        bf16_times.append(seconds(Shard.gather_bf16, model, device))
        fp8_times.append(seconds(lambda shard: shard.gather_fp8(scaling), model, device))
    bf16_time, fp8_time = statistics.median(bf16_times), statistics.median(fp8_times)

    def row(name: str, sent: float, elapsed: float, squared_error: float) -> str:
        return f"{name:<12}{sent:>14,.0f}{elapsed * 1e3:>12.2f}{model.error(squared_error):>18.5f}"

    lines = [
        f"{source or 'Synthetic weights'}: {len(model.shards)} matrices, "
        f"{model.elements:,} elements"
        + (f" ({model.left_out} other tensors left out)" if model.left_out else ""),
        f'{dist.get_world_size()} ranks, backend "{dist.get_backend()}", '
        f"PyTorch {torch.__version__}; bf16 in and out, casts included, "
        f"median of {arguments.repeats} passes",
        meaning,
        "",
        f"{'':<12}{'bytes sent':>14}{'time (ms)':>12}{'rel. error (L2)':>18}",
        row("bf16", bf16_bytes, bf16_time, model.squared_bf16_error),
        row(f"fp8 {scaling}", fp8_bytes, fp8_time, model.squared_fp8_error),
        "",
        f"Bytes saved: {1 - fp8_bytes / bf16_bytes:.1%}. Speed-up: {bf16_time / fp8_time:.2f}x.",
        f"FAILED: {wrong:,} elements differ from the oracle."
        if wrong
        else "Every element on every rank equals the oracle, bit for bit.",
    ]
    if dist.get_rank() == 0:
        print("\n".join(lines), flush=True)
    return wrong == 0


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("checkpoint", nargs="?", help="a safetensors file or a Hugging Face model")
    source.add_argument("--synthetic", action="store_true", help="random weights; no download")
    parser.add_argument("--recipe", choices=["tensor", *oracle.GROUPS], default="block")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    parser.add_argument("--repeats", type=int, default=7, help="timed passes (default: 7)")
    arguments = parser.parse_args(words)
    if arguments.checkpoint == "":
        parser.error("checkpoint is empty")
    if arguments.repeats < 1:
        parser.error(f"--repeats is {arguments.repeats}; it takes at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("a gather needs two ranks or more; run it with torchrun --nproc-per-node 2")
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    device, meaning = placement.choose_device(arguments.device)
    dist.init_process_group("fp8", timeout=timedelta(minutes=10))
    try:
        status: int | str = 0 if compare(arguments, device, meaning) else 1
    except checkpoints.CheckpointError as error:
        status = f"gather_checkpoint: {error}"
    dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    main()
