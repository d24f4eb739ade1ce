"""Trains a language model with FSDP2 in bf16, and a copy with FP8 on the wire, and compares them.

    torchrun --nproc-per-node 2 train_fsdp.py --slow-link
    torchrun --nproc-per-node 2 train_fsdp.py --model openai-community/gpt2 --text book.txt

Both start from the same weights and take turns on the same batches. Nothing is saved.
Exits with 1 if a loss is not finite.
"""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import timedelta
from itertools import islice

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import corpus
import fp8comm
import llama
import pacing
import placement
import pretrained
import training

HELD_OUT_BATCHES = 8
LOSSES_SHOWN = 10
# With 123M parameters, a slow link outweighs the host's work on a step.
GPU_WIDTH = 1536
# A CPU computes so slowly that it waits only for a link as slow as this.
PACED_MEGABITS = 100
RECIPES = ("auto", *training.SCALINGS, "fp6", "fp4")


class Run:
    """A model in training, with FP8 on the wire if it has a `recipe`."""

    def __init__(self, arguments: argparse.Namespace, mesh: DeviceMesh, recipe: str | None) -> None:
        source, length = arguments.model, arguments.length
        torch.manual_seed(arguments.seed)
        model: pretrained.Pretrained | llama.Llama
        if source:
            model = pretrained.Pretrained(source, length)
        else:
            with torch.device(mesh.device_type):
                model = llama.Llama(llama.of_width(arguments.width), length)
        training.shard(model, model.blocks, mesh)
        if recipe:
            grads = arguments.grads or recipe
            try:
                fp8comm.fsdp.enable(model, weights=recipe, grads=grads, exempt=arguments.exempt)
            except ValueError as error:
                raise pretrained.ModelError(error) from None
        self.trainer = training.Trainer(model, mesh, arguments.lr, arguments.steps)
        self.seconds: list[float] = []

    def step(self, batch: torch.Tensor) -> float:
        """Returns the mean loss of the ranks."""
        losses: list[torch.Tensor] = []
        # Both runs must draw the same dropout.
        torch.manual_seed(len(self.seconds) * dist.get_world_size() + dist.get_rank())
        self.seconds.append(
            placement.seconds(lambda: losses.append(self.trainer.step(batch)), batch.device.type)
        )
        return float(self.trainer.over_ranks(losses))


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def say_row(name: str, cells: Iterable[object], form: str = "") -> None:
    say(f"{name:<24}" + "".join(f"{cell:>16{form}}" for cell in cells))


def compare(arguments: argparse.Namespace, device: torch.device, meaning: str) -> bool:
    source, steps = arguments.model, arguments.steps
    rank, ranks = dist.get_rank(), dist.get_world_size()
    text = corpus.read(arguments.text) if arguments.text else corpus.python_documentation()
    tokens = pretrained.tokenize(source, text) if source else llama.tokenize(text)
    data = corpus.Corpus(tokens.to(device), arguments.length, arguments.batch, ranks)
    mesh = training.world_mesh(device.type)
    runs = [Run(arguments, mesh, recipe) for recipe in (None, arguments.recipe)]

    is_paced = arguments.slow_link and device.type == "cpu"
    if is_paced:
        pacing.reduce_with_nccls_bytes(runs[0].trainer.model)
        meaning += (
            f"\nWire-bound: the sockets are slowed to {PACED_MEGABITS} Mb/s. At their full speed "
            "a CPU waits for its matmuls, and gains little."
        )

    parameters = sum(parameter.numel() for parameter in runs[0].trainer.model.parameters())
    say(
        f"{source or 'A Llama over bytes'}: {parameters:,} parameters, on "
        f"{len(tokens):,} tokens of {arguments.text or 'the documentation of Python'}\n"
        f"{ranks} ranks, PyTorch {torch.__version__}; batches of {arguments.batch} x "
        f"{arguments.length} tokens a rank; fp32 shards, bf16 compute\n{meaning}\n"
    )
    say_row("", ["bf16", f"fp8 {arguments.recipe}"])
    held_out = data.held_out(rank)[:HELD_OUT_BATCHES]
    say_row("first held-out loss", [run.trainer.evaluate(held_out) for run in runs], ".4f")
    before = fp8comm.stats()
    for step, batch in enumerate(islice(data.training(rank, arguments.seed), steps), 1):
        # Taking turns spreads any drift of the machine over both.
        with pacing.limited_to(PACED_MEGABITS) if is_paced else nullcontext():
            losses = [run.step(batch) for run in runs]
        if step == 1 or step % math.ceil(steps / LOSSES_SHOWN) == 0:
            say_row(f"loss at step {step}", losses, ".4f")
    after = fp8comm.stats()
    # fp8comm counts only the enabled model's collectives, and what they would have sent in bf16.
    sent = [(after[key] - before[key]) / steps for key in ("original_bytes", "wire_bytes")]
    last = [run.trainer.evaluate(held_out) for run in runs]
    times = [1e3 * statistics.median(run.seconds) for run in runs]

    say_row("last held-out loss", last, ".4f")
    say_row("median step (ms)", times, ".1f")
    say_row("rank 0's bytes a step", sent, ",.0f")
    say(f"\nBytes saved: {1 - sent[1] / sent[0]:.1%}. Speed-up: {times[0] / times[1]:.2f}x.")
    finite = all(map(math.isfinite, last))
    if not finite:
        say("FAILED: a loss is not finite; try a lower --lr.")
    return finite


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", help="a Hugging Face model or its folder (default: a built-in Llama)")
    add("--width", type=int, help="of the built-in Llama (default: 1536 on a GPU, or else 256)")
    add("--text", help="a UTF-8 file (default: the documentation that ships with Python)")
    add("--recipe", choices=RECIPES, default="auto", help="default: auto")
    add("--grads", choices=RECIPES, help="the recipe for gradients (default: that of --recipe)")
    add("--exempt", nargs="*", default=(), metavar="PATTERN", help="parameters to send in bf16")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    add(
        "--slow-link",
        action="store_true",
        help="make the step wait for the link: the ranks share one GPU and talk over loopback, or "
        f"on the CPU their sockets are slowed to {PACED_MEGABITS} Mb/s",
    )
    add("--steps", type=int, default=50, help="default: 50")
    add("--batch", type=int, default=2, help="rows a rank (default: 2)")
    add("--length", type=int, default=64, help="tokens a row (default: 64)")
    add("--lr", type=float, help="the peak learning rate (default: 0.25 / width; --model: 5e-5)")
    add("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args(words)
    if arguments.width is None:
        on_cpu = placement.why_the_cpu(arguments.device)
        arguments.width = llama.SMALL.width if on_cpu else GPU_WIDTH
    elif arguments.model:
        parser.error("--width is for the built-in Llama; leave it out with --model")
    if arguments.width < 1 or arguments.width % llama.HEAD_WIDTH:
        parser.error(f"--width is {arguments.width}; it takes {llama.HEAD_WIDTH} or a multiple")
    if arguments.lr is None:
        arguments.lr = 5e-5 if arguments.model else 0.25 / arguments.width
    for flag in ("model", "text"):
        if getattr(arguments, flag) == "":
            parser.error(f"--{flag} is empty")
    for flag in ("steps", "batch", "length", "lr"):
        if not 0 < (value := getattr(arguments, flag)) < math.inf:
            parser.error(f"--{flag} is {value}; it takes a finite number above 0")
    if not 0 <= arguments.seed < 2**64:
        parser.error(f"--seed is {arguments.seed}; it takes 0 to 2^64 - 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU")
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("sharding needs two ranks or more; run it with torchrun --nproc-per-node 2")
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    device, meaning = placement.choose_device(arguments.device, one_gpu=arguments.slow_link)
    dist.init_process_group(placement.backend(device), timeout=timedelta(minutes=10))
    try:
        status: int | str = 0 if compare(arguments, device, meaning) else 1
    except (corpus.TextError, pretrained.ModelError) as error:
        status = f"train_fsdp: {error}"
    dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    main()
