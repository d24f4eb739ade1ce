"""A model of which tensor-parallel peers hold partly copies, and partly their own parts.

As a program, `tp_copies.py FOLDER` runs NODE_CASES on six ranks: a group needs three to lie over
nodes in more than one way. Each rank saves its outcomes in FOLDER.
"""

import itertools
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fp8comm
from logs import logged
from samples import afresh, counted, fallbacks

KINDS = ("fsdp", "replicate", "ddp")
RANKS = 6
# FP8COMM_RANKS_PER_NODE in the groups of the first peers and of the second.
LAYOUTS = {"unlike": (2, 3), "alike": (2, 2), "one level": (1, 3)}
NODE_CASES = [
    *itertools.product(KINDS, LAYOUTS, ["auto"], [True]),
    *itertools.product(KINDS, ["unlike"], ["block"], [True]),
    *itertools.product(KINDS, ["alike", "one level", "straddled"], ["auto"], [False]),
]


class Outcome(NamedTuple):
    # This rank's shards of the copies' gradients, in two steps.
    gradients: torch.Tensor
    compresses: bool
    fallbacks: dict[str, int]
    log: str


def build(kind, mesh, rows=128, declared=True, apart=True, bucket_cap_mb=25):
    """The peers are along the mesh's dimension "inner".

    declared: whether any DTensor tells of them.
    apart: whether the copies are a unit of their own, in which none does.
    """
    torch.manual_seed(0)
    # An odd count of scale groups, which the ranks of an all-reduce cannot share evenly.
    copied = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 67), nn.Linear(67, 128))
    model = nn.Sequential(copied, nn.Linear(128, rows, bias=False)).to(mesh.device_type)
    if declared:
        parallelize_module(model[1], mesh["inner"], ColwiseParallel(output_layouts=Replicate()))
    if kind == "ddp":
        return replicate(model, device_mesh=mesh["outer"], bucket_cap_mb=bucket_cap_mb)
    wrap = fully_shard if kind == "fsdp" else replicate_with_fsdp.replicate
    for module in (copied, model) if apart else (model,):
        wrap(module, mesh=mesh["outer"])
    return model


def train(model, mesh, enabled=None, **recipes):
    """enabled: the part of the model to give to enable."""
    data_parallel, gradients = mesh.get_group("outer"), []
    generator = torch.Generator().manual_seed(data_parallel.rank())
    copies = list(model[0].parameters())
    with logged() as messages:
        fp8comm.enable(enabled or model, **recipes)
    with counted(data_parallel) as added, fallbacks(data_parallel) as reasons:
        for _ in range(2):
            x = torch.randn(8, 128, generator=generator).to(mesh.device_type)
            model(x).square().sum().backward()
            for copy in copies:
                local = copy.grad.to_local() if isinstance(copy.grad, DTensor) else copy.grad
                gradients.append(local.flatten().cpu().clone())
                copy.grad = None
    compresses = added["wire_bytes"] < added["original_bytes"]
    return Outcome(torch.cat(gradients), compresses, dict(reasons), "".join(messages))


def _rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    outcomes = {}
    for case in NODE_CASES:
        kind, layout, grads, declared = case
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("outer", "inner"))
        if layout == "straddled":
            # Of five ranks on a node, the first peers' group has three, and sees nothing amiss.
            variables = {"LOCAL_WORLD_SIZE": "5"}
        else:
            on_a_node = LAYOUTS[layout][mesh.get_local_rank("inner")]
            variables = {"FP8COMM_RANKS_PER_NODE": str(on_a_node)}
        with afresh(mesh.get_group("outer"), **variables):
            model = build(kind, mesh, declared=declared)
            outcomes[case] = tuple(train(model, mesh, weights=None, grads=grads))
    torch.save(outcomes, folder / f"rank-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
