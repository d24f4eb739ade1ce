"""Trains a model of 51M parameters on 101M bytes of text, in bf16 and with rounded traffic.

Four ranks are simulated on one GPU. Runs of one seed share their initial weights and their batches.
Each run is appended to the output as a line of JSON, for curves.py.
"""

import argparse
import json
import math
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import fp8comm
import placement
import report
import source_text
from byte_model import ByteModel, Shape
from simulated_ranks import Ranks, Wire

BF16, KEEP_FP8 = "bf16", "keep_fp8"
CONTROLS = ("control", "coarse-control")
# The `weights` and `grads` of enable.
VARIANTS: dict[str, tuple[fp8comm.Recipe | str, str] | None] = {
    BF16: None,
    "auto": ("auto", "auto"),
    "fp6+fp4": ("fp6", "fp4"),
    # It also has keep_fp8=True.
    KEEP_FP8: ("auto", "auto"),
    # Four bits are too few for weights, so these show how much harm the comparison can detect.
    CONTROLS[0]: ("fp4", "auto"),
    CONTROLS[1]: (fp8comm.Recipe("tensor", "e2m1", pow2=True), "auto"),
}


class Run(NamedTuple):
    variant: str
    seed: int

    def __str__(self) -> str:
        return f"{self.variant}:{self.seed}"


RUNS = [Run(name, seed) for seed in (0, 1) for name in VARIANTS if not (seed and name in CONTROLS)]


@dataclass(frozen=True)
class Plan:
    shape: Shape
    steps: int
    # Rows of one rank.
    batch: int
    held_out_batches: int
    ranks: int = 4
    rate: float = 8e-4

    def share_of_rate(self, step: int) -> float:
        """Up over a tenth of the steps, and then down to zero."""
        return min((step + 1) / (0.1 * self.steps), (self.steps - step) / (0.9 * self.steps))


FULL = Plan(Shape(1280, 2688, 10, depth=3, length=256), steps=1536, batch=64, held_out_batches=192)
TINY = Plan(Shape(128, 384, 2, depth=2, length=16), steps=10, batch=2, held_out_batches=4)


class Rows:
    """The text on the device. Each byte is predicted once."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        length = plan.shape.length
        text = source_text.read(
            source_text.installed(source_text.PACKAGES),
            plan.steps * plan.ranks * plan.batch * length + 1,
            plan.held_out_batches * plan.batch * length + 1,
        )
        self._plan, self.sha256 = plan, text.sha256
        self.training, self.held_out = (
            torch.frombuffer(bytearray(part), dtype=torch.uint8)
            .to(device)
            .unfold(0, length + 1, length)
            for part in (text.training, text.held_out)
        )

    def steps(self, seed: int) -> torch.Tensor:
        """`[steps, ranks, batch, length + 1]`."""
        order = torch.randperm(len(self.training), generator=torch.Generator().manual_seed(seed))
        return self.training[order.view(-1, self._plan.ranks, self._plan.batch)]

    def held_out_batches(self) -> torch.Tensor:
        return torch.unflatten(self.held_out, 0, (-1, self._plan.batch))


def wire_for(variant: str, model: ByteModel, device: torch.device) -> Wire | None:
    recipes = VARIANTS[variant]
    if recipes is None:
        return None
    if not dist.is_initialized():
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(placement.backend(device), store=store, rank=0, world_size=1)
    assert dist.group.WORLD is not None
    wire = Wire(model, *recipes, dist.group.WORLD, keep_fp8=variant == KEEP_FP8)
    # The simulation is tested against real ranks on the host, so the device must agree with that.
    name, master = max(model.named_parameters(), key=lambda item: item[1].numel())
    here, host = (
        (wire.weight(name, x).cpu(), wire.gradient(name, x.bfloat16(), 0, 4).cpu())
        for x in (master.detach(), master.detach().cpu())
    )
    if not all(map(torch.equal, here, host)):
        raise RuntimeError(f"{variant}: {device} does not round {name} as the host does")
    return wire


def train(run: Run, plan: Plan, rows: Rows, device: torch.device) -> dict[str, Any]:
    start = time.perf_counter()
    torch.manual_seed(run.seed)
    with device:
        model = ByteModel(plan.shape)
    ranks = Ranks(model, wire := wire_for(run.variant, model, device))
    if device.type == "cuda":
        # All blocks of all runs share one compilation.
        for block in ranks.unsharded.get_submodule("blocks").children():
            block.compile(fullgraph=True, dynamic=False)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, plan.rate, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, plan.share_of_rate)

    losses, shown, shown_at = [], 0, start
    step_tokens = plan.ranks * plan.batch * plan.shape.length
    for step, batches in enumerate(rows.steps(run.seed), 1):
        losses.append(ranks.backward(batches))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        # Only here does the host wait for the device.
        if step in (1, 16) or step % (plan.steps // 8) == 0:
            loss, now = float(torch.stack(losses[shown:]).mean()), time.perf_counter()
            if not math.isfinite(loss):
                raise FloatingPointError(f"{run}: the loss is {loss} by step {step}")
            rate = (step - shown) * step_tokens / (now - shown_at)
            progress = f"step {step}, loss {loss:.4f}, {rate:,.0f} tokens/s"
            print(f"{run}: {now - start:.0f} s, {progress}", flush=True)
            shown, shown_at = step, now

    return run._asdict() | {
        "recipes": [repr(wire.weights), repr(wire.grads)] if wire else None,
        "exact_weights": sorted(wire.exact_weights) if wire else None,
        "kept_weights": sorted(ranks.kept),
        "parameters": sum(parameter.numel() for parameter in parameters),
        "training_tokens": plan.steps * step_tokens,
        "held_out_tokens": rows.held_out[:, 1:].numel(),
        "gathered": ranks.evaluate(rows.held_out_batches(), exact=False),
        "saved": ranks.evaluate(rows.held_out_batches(), exact=True),
        "losses": [round(loss, 5) for loss in torch.stack(losses).tolist()],
        "seconds": time.perf_counter() - start,
    }


def parse_run(text: str) -> Run:
    variant, _, seed = text.partition(":")
    if variant not in VARIANTS or not seed.isdecimal():
        raise argparse.ArgumentTypeError(
            f"it is {text!r}; it takes one of {', '.join(VARIANTS)} and a seed, as in {RUNS[1]}"
        )
    return Run(variant, int(seed))


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument(
        "--runs",
        nargs="+",
        type=parse_run,
        default=RUNS,
        metavar="VARIANT:SEED",
        help=f"default: {' '.join(map(str, RUNS))}",
    )
    arguments = report.parse(parser)
    plan = TINY if arguments.tiny else FULL
    device = torch.device("cpu" if arguments.tiny else "cuda:0")
    rows = Rows(plan, device)
    setting = {
        "device": "CPU" if arguments.tiny else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tiny": arguments.tiny,
        "plan": asdict(plan),
        "text_sha256": rows.sha256,
    }
    print(setting, flush=True)

    status = 0
    for run in arguments.runs:
        try:
            result = train(run, plan, rows, device)
        except Exception:
            traceback.print_exc()
            status = 1
            continue
        with arguments.output.open("a") as file:
            print(json.dumps(setting | result), file=file)
        final = sum(result["gathered"]) / plan.held_out_batches
        print(f"{run}: held-out loss {final:.5f} in {result['seconds']:.0f} s", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    main()
