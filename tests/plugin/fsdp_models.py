"""Tiny models, whose forward gives the loss, and meshes for them.

They use only operators that give the same bits on every run, on a GPU too.
"""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from samples import noise

# Shards cut tiles at every world size, three ranks shard unevenly, and last groups are short.
HIDDEN, INNER, WORDS, TOKENS = 144, 200, 37, 6


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN, inner=INNER):
        super().__init__()
        self.norm = nn.LayerNorm(hidden)
        self.up = nn.Linear(hidden, inner)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, depth=2, hidden=HIDDEN, inner=INNER, tied=False, block=Block):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, hidden)
        self.blocks = nn.ModuleList(block(hidden, inner) for _ in range(depth))
        self.head = nn.Linear(hidden, WORDS, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.units = [f"blocks.{index}" for index in range(depth)]

    def batch(self, seed):
        tokens = torch.randperm(WORDS, generator=torch.Generator().manual_seed(seed))[:TOKENS]
        return [tokens, noise(TOKENS, WORDS, seed=seed)]

    def forward(self, tokens, targets, skip=None, call=nn.Module.__call__):
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            if index != skip:
                x = call(block, x)
        return (self.head(x).float() - targets).square().mean()


class Products(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"w{index}", nn.Parameter(torch.empty(shape)))

    def forward(self, factors):
        pairs = zip(self.parameters(), factors, strict=True)
        return sum((w * factor).sum() for w, factor in pairs if factor is not None)


class Bag(nn.Module):
    """One unit of parameters of any shapes. A batch is their gradients; None leaves one unused."""

    units = ()

    def __init__(self, *shapes):
        super().__init__()
        self.shapes = shapes
        self.bag = Products(shapes)

    def batch(self, seed):
        return [
            noise(*shape, dtype=torch.float32, seed=seed + index) if all(shape) else None
            for index, shape in enumerate(self.shapes)
        ]

    def forward(self, *factors):
        # A new tensor, so that hooks on the bag's output run after FSDP2's on this one.
        return self.bag(factors).to(torch.float32, copy=True)


def initialized(model):
    """The same heavy-tailed weights on every rank, which bf16 cannot hold."""
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            if parameter.is_floating_point():
                parameter.copy_(noise(*parameter.shape, dtype=torch.float32, seed=seed) / 32)
    return model


def line(group, device):
    # DTensor's caches take meshes of the same ranks and names for one, whatever their groups.
    return DeviceMesh.from_group(group, device, mesh_dim_names=(f"group{group.group_name}",))


@functools.cache
def grid(device, outer, inner):
    """Of all four ranks. Cached, since NCCL takes a second to connect a new group."""
    return init_device_mesh(device, (outer, inner), mesh_dim_names=("outer", "inner"))
