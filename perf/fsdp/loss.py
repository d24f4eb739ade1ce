"""Trains a small model with paired seeds, in bf16 and with rounded weights and gradients.

Run it under torchrun. Each pair of ranks takes its share of the runs, and appends each to the
output as a line of JSON, for curves.py.
"""

import json
import time
import traceback
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import corpus
import launch
import llama
import placement
import report
import training
from contenders import CONTROL, NARROW, OURS, STOCK, Contender

RANKS = 2
SEEDS = range(3)
RUNS = [
    (contender, seed) for seed in SEEDS for contender in (STOCK, OURS["block"], NARROW, CONTROL)
]
RUNS += [(contender, SEEDS[0]) for scaling, contender in OURS.items() if scaling != "block"]


@dataclass(frozen=True)
class Plan:
    shape: llama.Shape
    steps: int
    batch: int
    length: int
    rate: float = 1e-3


FULL = Plan(llama.SMALL, steps=500, batch=16, length=128)
TINY = Plan(llama.Shape(64, 128, heads=2, kv_heads=2, depth=1), steps=10, batch=2, length=32)


def text(tiny: bool) -> torch.Tensor:
    return llama.tokenize(corpus.python_documentation()[: 20_000 if tiny else None])


def run(
    contender: Contender,
    seed: int,
    plan: Plan,
    data: corpus.Corpus,
    mesh: DeviceMesh,
    adamw: training.AdamW = torch.optim.AdamW,
) -> dict[str, Any]:
    start, rank = time.perf_counter(), mesh.get_local_rank()
    torch.manual_seed(seed)
    model = llama.Llama(plan.shape, plan.length)
    # Collectives on a shared GPU are slow, and the cut into units changes no scale: one will do.
    contender.shard(model, [], mesh)
    trainer = training.Trainer(model, mesh, plan.rate, plan.steps, adamw)
    batches = data.training(rank, seed)
    losses = [trainer.step(next(batches)) for _ in range(plan.steps)]
    held_out = data.held_out(rank)
    return {
        "scaling": contender.scaling,
        "seed": seed,
        "final_loss": trainer.evaluate(held_out),
        "losses": [round(loss, 4) for loss in trainer.over_ranks(losses).tolist()],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "training_tokens": len(data.training_rows) * plan.length,
        "held_out_tokens": mesh.size() * held_out[..., 1:].numel(),
        "seconds": time.perf_counter() - start,
    }


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument(
        "--gloo", action="store_true", help="unlike NCCL, it leaves the GPU to others as it waits"
    )
    arguments = report.parse(parser)
    plan = TINY if arguments.tiny else FULL
    device, _ = placement.choose_device("cpu" if arguments.tiny else "cuda")
    backend = "gloo" if arguments.gloo else placement.backend(device)
    timeout = timedelta(seconds=60)
    dist.init_process_group(backend, timeout=timeout)
    pair, pairs = dist.new_subgroups(RANKS, timeout=timeout)
    mesh = DeviceMesh.from_group(pair, device.type)
    setting = {
        "device": "CPU" if arguments.tiny else torch.cuda.get_device_name(),
        "backend": backend,
        "torch": torch.__version__,
        "tiny": arguments.tiny,
        "plan": asdict(plan),
    }
    data = corpus.Corpus(text(arguments.tiny).to(device), plan.length, plan.batch, RANKS)
    if dist.get_rank() == 0:
        arguments.output.write_text("")
    placement.over_ranks(0)

    status = 0
    for contender, seed in RUNS[dist.get_rank() // RANKS :: len(pairs)]:
        try:
            result = run(contender, seed, plan, data, mesh)
        except Exception:
            traceback.print_exc()
            status = 1
            continue
        if mesh.get_local_rank() == 0:
            with arguments.output.open("ab", buffering=0) as file:
                file.write(f"{json.dumps(setting | result)}\n".encode())
            outcome = f"{result['final_loss']:.4f} in {result['seconds']:.1f} s"
            print(f"{contender.name}, seed {seed}: {outcome}", flush=True)
    launch.end(status)


if __name__ == "__main__":
    main()
