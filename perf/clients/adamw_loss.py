"""Trains a small model under FSDP2 with paired seeds, with PyTorch's AdamW and with fp8comm's.

Run it under torchrun, with up to six ranks. Each takes its share of the runs, alone.
"""

import statistics
import sys
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import corpus
import fp8comm
import loss
import placement
import report
import training
from contenders import STOCK

OPTIMIZERS: dict[str, training.AdamW] = {"torch": torch.optim.AdamW, "fp8comm": fp8comm.optim.AdamW}
RUNS = [(name, seed) for seed in loss.SEEDS for name in OPTIMIZERS]


def judge(results: report.Report, runs: list[dict[str, Any]]) -> None:
    final = {(run["optimizer"], run["seed"]): run["final_loss"] for run in runs}
    rows = {f"seed {seed}": [final[name, seed] for name in OPTIMIZERS] for seed in loss.SEEDS}
    rows["mean"] = [statistics.mean(column) for column in zip(*rows.values(), strict=True)]
    results.say(f"\n{'held-out loss':<16}" + "".join(f"{name:>10}" for name in OPTIMIZERS))
    for title, (theirs, ours) in rows.items():
        results.say(f"{title:<16}{theirs:>10.4f}{ours:>10.4f}{ours / theirs - 1:>+10.2%}")
    theirs, ours = rows["mean"]
    results.judge("difference of the mean final losses (%)", 100 * abs(ours / theirs - 1), "<=", 1)


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    plan = loss.TINY if arguments.tiny else loss.FULL
    # One rank takes the whole batch of loss.py.
    plan = replace(plan, batch=loss.RANKS * plan.batch)
    device, _ = placement.choose_device("cpu" if arguments.tiny else "cuda")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    alone, _ = dist.new_subgroups(1)
    mesh = DeviceMesh.from_group(alone, device.type)
    data = corpus.Corpus(loss.text(arguments.tiny).to(device), plan.length, plan.batch, ranks=1)

    own = [
        loss.run(STOCK, seed, plan, data, mesh, OPTIMIZERS[name]) | {"optimizer": name}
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
