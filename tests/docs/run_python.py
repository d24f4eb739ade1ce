"""run_python.py RANK FOLDER: one of two ranks that run the manual's Python blocks on the CPU.

A page's blocks run in order, in one namespace. Its prelude yields the names that they take for
granted, and then checks what they did.
"""

import functools
import itertools
import sys
from collections import OrderedDict
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8comm
from manual import PAGES, blocks_of

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
WIDTH = 128


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


def network():
    def named(**modules):
        return nn.Sequential(OrderedDict(modules))

    blocks = nn.Sequential(*(named(feed_forward=FeedForward()) for _ in range(4)))
    return named(blocks=blocks, head=nn.Linear(WIDTH, WIDTH))


def step(model):
    model(torch.randn(2, 4, WIDTH)).sum().backward()


@contextmanager
def saving_bytes():
    def saved():
        return fp8comm.stats()["original_bytes"] - fp8comm.stats()["wire_bytes"]

    before = saved()
    yield
    assert saved() > before, "nothing travelled in FP8"


def readme():
    model = fully_shard(network())
    yield {"model": model}
    with saving_bytes():
        step(model)


def pytorch():
    sent, received = [[3, 5], [0, 2]][RANK], [[3, 0], [5, 2]][RANK]
    part, tokens = torch.randn([100, 37][RANK], WIDTH), torch.randn(sum(sent), WIDTH)
    with saving_bytes():
        yield {"part": part, "tokens": tokens, "sent": sent, "received": received}


def backend():
    with saving_bytes():
        yield {"gradient": torch.randn(1 << 18)}


def concat():
    yield {
        "a": torch.randn(3, 5).to(torch.float8_e5m2),
        "b": torch.randn(7, 3).to(torch.float8_e5m2),
    }


def fsdp():
    model = network()
    yield {"model": model, "batch": torch.randn(2, 4, WIDTH)}
    with saving_bytes():
        step(model)


def fp8_matmuls():
    model = fully_shard(network())
    names = {"model": model}
    yield names
    up = model.blocks[0].feed_forward.up
    up.forward = lambda x: names["Multiply"].apply(x.flatten(0, 1), up.weight).view_as(x)
    with saving_bytes():
        step(model)
    assert up.weight.grad.to_local().any()


def frameworks():
    model = fully_shard(network())
    yield {"model": model}
    with saving_bytes():
        step(model)


def export():
    received = {}
    engine = SimpleNamespace(update=received.__setitem__)
    with saving_bytes():
        yield {"model": fully_shard(network()), "engine": engine}
    assert received["blocks.0.feed_forward.up.weight"].dtype == torch.float8_e4m3fn
    assert Path("model-fp8/config.json").exists()


def ddp():
    names = {"model": network()}
    yield names
    with saving_bytes():
        step(names["model"])


def tp():
    block = network().blocks[0]
    yield {"block": block, "mesh": init_device_mesh("cpu", (2,))}
    with saving_bytes():
        step(block)


def optim():
    model = fully_shard(network())
    optimizer = fp8comm.optim.AdamW(model.parameters())
    step(model)
    optimizer.step()
    optimizer.zero_grad()
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / "checkpoint")
    names = {"model": model, "path": FOLDER / "checkpoint"}
    yield names
    assert names["optimizer"].state_dict()["state"][0]["exp_avg"].to_local().any()


def nothing():
    yield {}


PRELUDES = {
    prelude.__name__: prelude
    for prelude in (readme, pytorch, backend, concat, fsdp, frameworks, export, ddp, tp, optim)
} | {"fp8-matmuls": fp8_matmuls}


def main():
    def connect(initialize, backend):
        """Stands in for the launcher, and lets each page start a group of its own."""
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        store = dist.FileStore(str(FOLDER / f"store-{next(groups)}"), 2)
        initialize(backend, store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=60))

    groups = itertools.count()
    dist.init_process_group = functools.partial(connect, dist.init_process_group)
    for page in PAGES:
        blocks = [block for block in blocks_of(page, "python") if not block.excuse]
        if not blocks:
            continue
        dist.init_process_group("gloo")
        with contextmanager(PRELUDES.get(page.stem.lower(), nothing))() as names:
            names |= {"torch": torch, "dist": dist, "fp8comm": fp8comm}
            for block in blocks:
                if not dist.is_initialized():
                    dist.init_process_group("fp8")
                exec(block.compiled(), names)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
