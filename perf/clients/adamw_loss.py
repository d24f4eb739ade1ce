"""Trains a small model under FSDP2 with paired seeds, with PyTorch's AdamW and with fp8comm's.

Run it under torchrun, with up to six ranks. Each takes its share of the runs, alone.
"""

import statistics
import sys
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import corpus
import fp8comm
import llama
import placement
import report
import training

OPTIMIZERS: dict[str, training.AdamW] = {"torch": torch.optim.AdamW, "fp8comm": fp8comm.optim.AdamW}
SEEDS = range(3)
RUNS = [(name, seed) for seed in SEEDS for name in OPTIMIZERS]


@dataclass(frozen=True)
class Plan:
    shape: llama.Shape
    steps: int
    batch: int
    length: int
    rate: float = 1e-3


FULL = Plan(llama.SMALL, steps=500, batch=32, length=128)
TINY = Plan(llama.Shape(64, 128, heads=2, kv_heads=2, depth=1), steps=10, batch=4, length=32)


def train(
    optimizer: str, seed: int, plan: Plan, data: corpus.Corpus, mesh: DeviceMesh
) -> dict[str, Any]:
    start = time.perf_counter()
    torch.manual_seed(seed)
    model = llama.Llama(plan.shape, plan.length)
    training.shard(model, [], mesh)
    trainer = training.Trainer(model, mesh, plan.rate, plan.steps, OPTIMIZERS[optimizer])
    batches = data.training(0, seed)
    losses = [trainer.step(next(batches)) for _ in range(plan.steps)]
    return {
        "optimizer": optimizer,
        "seed": seed,
        "final_loss": trainer.evaluate(data.held_out(0)),
        "losses": [round(loss, 4) for loss in trainer.over_ranks(losses).tolist()],
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "seconds": time.perf_counter() - start,
    }


def judge(results: report.Report, runs: list[dict[str, Any]]) -> None:
    final = {(run["optimizer"], run["seed"]): run["final_loss"] for run in runs}
    rows = {f"seed {seed}": [final[name, seed] for name in OPTIMIZERS] for seed in SEEDS}
    rows["mean"] = [statistics.mean(column) for column in zip(*rows.values(), strict=True)]
    results.say(f"\n{'held-out loss':<16}" + "".join(f"{name:>10}" for name in OPTIMIZERS))
    for title, (theirs, ours) in rows.items():
        results.say(f"{title:<16}{theirs:>10.4f}{ours:>10.4f}{ours / theirs - 1:>+10.2%}")
    theirs, ours = rows["mean"]
    results.judge("difference of the mean final losses (%)", 100 * abs(ours / theirs - 1), "<=", 1)


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    plan = TINY if arguments.tiny else FULL
    device, _ = placement.choose_device("cpu" if arguments.tiny else "cuda")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    alone, _ = dist.new_subgroups(1)
    mesh = DeviceMesh.from_group(alone, device.type)
    text = corpus.python_documentation()[: 20_000 if arguments.tiny else None]
    data = corpus.Corpus(llama.tokenize(text).to(device), plan.length, plan.batch, ranks=1)

    own = [
        train(name, seed, plan, data, mesh)
        for name, seed in RUNS[dist.get_rank() :: dist.get_world_size()]
    ]
    shares: list[list[dict[str, Any]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(shares, own)
    runs = [run for share in shares for run in share]

    results = report.Report(arguments.output, arguments.tiny, dist.get_rank())
    name = "CPU" if arguments.tiny else torch.cuda.get_device_name()
    results.figures |= {"device": name, "plan": asdict(plan), "runs": runs}
    results.say(f"{name}; PyTorch {torch.__version__}; {runs[0]['parameters']:,} parameters")
    results.say(str(plan))
    judge(results, runs)
    status = results.close()
    dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    main()
