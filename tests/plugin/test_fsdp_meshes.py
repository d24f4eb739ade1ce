"""FSDP2 as one dimension of a larger mesh: HSDP, tensor parallelism and expert parallelism."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fsdp_models import Bag, Block, Net, grid, line
from fsdp_pair import BF16, FP16, FP32_REDUCE, Pair
from fsdp_reference import local
from samples import counted

pytestmark = pytest.mark.ranks(4)


@pytest.mark.parametrize("policy", [BF16, FP32_REDUCE, FP16], ids=["bf16", "fp32 reduce", "fp16"])
def test_hsdp(group, device, policy):
    Pair(Net(1), grid(device, 2, 2), policy).enable("tile").train().check()


@pytest.mark.parametrize(
    "options",
    [{}, {"all_reduce": False}, {"scatter": False, "all_reduce": False}],
    ids=["synced each time", "all-reduced last", "synced last"],
)
def test_hsdp_microbatches(group, device, options):
    pair = Pair(Bag((4, 128)), grid(device, 2, 2)).enable()
    for gradient in (7.0, 14.0, 28.0):
        pair.forward([torch.full((4, 128), gradient)])
        pair.backward(**options if gradient < 28 else {})
    pair.check()
    assert local(pair.model.bag.w0.grad).unique().tolist() == [49]


def tensor_parallel(mesh):
    def prepare(model):
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh, plan, src_data_rank=None)

    return prepare


@pytest.mark.parametrize("scaling", ["tensor", "row", "tile"])
def test_tensor_parallelism(group, device, scaling):
    mesh = grid(device, 2, 2)
    pair = Pair(Net(1), mesh["outer"], prepare=tensor_parallel(mesh["inner"]))
    pair.enable(scaling, scaling).train().check()


def test_tensor_parallel_ranks_share_an_amax_when_fsdp_has_one_rank(group, device):
    mesh = grid(device, 1, 4)
    pair = Pair(Net(1), mesh["outer"], prepare=tensor_parallel(mesh["inner"]))
    assert pair.enable("tensor").train().check() == {"collectives": 2 * 2}


def test_tensor_parallelism_halves_the_bytes(group, device):
    mesh = grid(device, 2, 2)
    pair = Pair(Net(1, 256, 256), mesh["outer"], prepare=tensor_parallel(mesh["inner"])).enable()
    with counted(None) as added:
        pair.model.blocks[0].unshard()
    header, codes, scales, vectors = 16, 2 * 16384, 2 * 16384 // 128 * 4, 2 * (128 + 128 + 64)
    assert added["wire_bytes"] == header + codes + scales + vectors


class Stack(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(8, 130, hidden))

    def forward(self, x):
        weight = self.weight.to_local()
        return (x @ weight.mT).tanh().sum(0) @ weight[0]


class Mixture(Block):
    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.experts = nn.Sequential(Stack(hidden), nn.Tanh())

    def forward(self, x):
        x = super().forward(x)
        return x + self.experts(x)


@pytest.mark.parametrize("shape", [(1, 4), (2, 2)], ids=["1 rank", "2 ranks"])
def test_experts_with_their_own_mesh_and_recipe(group, device, shape):
    mesh = grid(device, *shape)

    def spread(model):
        stack = model.blocks[0].experts[0]
        weight = distribute_tensor(stack.weight, mesh["inner"], [Shard(0)], src_data_rank=None)
        stack.weight = nn.Parameter(weight)

    experts = "blocks.0.experts"
    model = Net(1, block=Mixture)
    pair = Pair(model, line(group, device), meshes={experts: mesh["outer"]}, prepare=spread)
    pair.enable("block", "row").enable("tile", "mx", scope=experts).train().check()
