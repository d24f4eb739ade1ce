"""Sums and gradients near the largest value of their dtype, beside the same in float64."""

import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm import Recipe
from samples import E5M2, SCALINGS, afresh, assert_same

RECIPES = [
    *map(Recipe, SCALINGS),
    Recipe(pow2=True),
    Recipe("mx", E5M2),
    Recipe(pow2=True, stochastic=True),
]


def assert_rounded(actual, exact):
    """Within two roundings of 1/8 where `exact` fits the dtype, and elsewhere Inf with its sign."""
    expected = exact.to(actual.dtype).double()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0.27, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32], ids=str)
def test_an_all_reduce_is_inf_only_where_it_overflows(group, device, dtype):
    pairs = [[64000, 0], [0, -64000], [65504, 0], [32000, 33000], [-50000, -50000], [9000, 1000]]
    terms = torch.tensor(pairs, dtype=torch.float64).t()[:, None].repeat(1, 4, 50)
    terms = (terms / 65504 * torch.finfo(dtype).max).to(dtype)
    x = terms[group.rank()].to(device)
    for recipe in RECIPES:
        total, mean = (
            fp8comm.all_reduce(x.clone(), recipe, op=op, group=group) for op in ("sum", "avg")
        )
        assert_rounded(total, terms.double().sum(0))
        assert_rounded(mean, terms.double().mean(0))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_ddp_does_not_round_the_sum_of_a_node(group, device, dtype):
    """Each node's sum overflows, or needs one more bit than the dtype has."""
    info = torch.finfo(dtype)
    large = 40000 if dtype == torch.half else info.max
    by_rank = [[large, 1, 1], [large, info.eps / 2, 1], [large, -1, 1], [large, info.eps / 2, -1]]
    gradients = torch.tensor(by_rank, dtype=dtype).repeat(1, 200)
    model = DistributedDataParallel(nn.Linear(8, 600, dtype=dtype, device=device))
    fp8comm.ddp.enable(model)
    with afresh(group, FP8COMM_RANKS_PER_NODE="2"):
        output = model(torch.ones(8, dtype=dtype, device=device))
        output.backward(gradients[group.rank()].to(device))
    assert_same(model.module.bias.grad, gradients.double().mean(0).to(dtype))
    assert_rounded(model.module.weight.grad[::3], torch.full((200, 8), large, dtype=torch.float64))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["reduce_scatter", "all_to_all", "all_gather"])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_is_inf_only_where_it_overflows(group, device, name, out_dtype):
    values = torch.tensor([655360, -655360, 64000, 1000]).to(out_dtype).repeat(32)
    for recipe in RECIPES:
        x = torch.ones(4, 128, dtype=torch.half, device=device, requires_grad=True)
        y = getattr(fp8comm, name)(x, recipe, out_dtype=out_dtype, group=group)
        # The backward of a gather adds up both ranks' gradients.
        y.backward((values / 2 if name == "all_gather" else values).to(device).expand_as(y))
        assert x.grad[0, :2].tolist() == [math.inf, -math.inf]
        assert_rounded(x.grad, values.double().expand(4, 128))


@pytest.mark.ranks(2)
def test_a_forward_move_still_saturates(group, device):
    x = torch.full((2, 4), 655360.0, device=device)
    for function in (fp8comm.all_gather, fp8comm.all_to_all):
        assert function(x, out_dtype=torch.half, group=group).unique().tolist() == [65504]
