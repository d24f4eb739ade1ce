"""Values that FP8 could lose: small ones, those between two codes, NaN and Inf."""

import math

import pytest
import torch

import fp8comm
from fsdp_models import Bag, Net, line
from fsdp_pair import FP16, FP32, Pair
from fsdp_reference import local
from samples import SCALINGS, afresh, assert_same


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_small_gradient_survives_beside_a_large_one(group, device, scaling):
    pair = Pair(Bag((2, 100), (2, 28)), line(group, device), FP32).enable(grads=scaling)
    pair.forward([torch.ones(2, 100), torch.full((2, 28), 1e-6)])
    pair.backward()
    pair.check()
    small = local(pair.model.bag.w1.grad).flatten().tolist()
    # A scale of mx is a power of two, so half of the mean is rounded to four bits.
    assert small == pytest.approx([1e-6] * 28, rel=2**-5 if scaling == "mx" else 1e-6)


@pytest.mark.ranks(2)
def test_fp32_weights_are_not_rounded_to_bf16_first(group, device):
    model = Pair(Bag((2, 8)), line(group, device)).enable().model
    local(model.bag.w0).copy_(torch.tensor([448, 17.03125]).repeat(4))
    model.unshard()
    assert model.bag.w0.unique().tolist() == [18, 448]


@pytest.mark.ranks(2)
def test_stochastic_gradients_are_unbiased_and_repeatable(group, device):
    """The owner's 17 is exact. To nearest, the other's is 16, and the total 1,650."""
    halfway = torch.tensor([448.0, 17.0], device=device).repeat(2, 1)

    def total(recipe, calls):
        with afresh(group):
            model = Pair(Bag((2, 2)), line(group, device), FP32, watch=False).model
            fp8comm.fsdp.enable(model, grads=recipe)
            model.set_reshard_after_backward(False)
            shard, totals = model.bag.w0, []
            for _ in range(calls):
                model(halfway).backward()
                totals.append(local(shard.grad)[0].clone())
        return torch.stack(totals).cpu()

    recipe = fp8comm.Recipe(stochastic=True, seed=5)
    drawn, again, nearest = total(recipe, 100), total(recipe, 20), total("block", 1)
    assert drawn[-1].tolist() == [44800, pytest.approx(1700, abs=20)]
    assert_same(again, drawn[:20])
    assert nearest.tolist() == [[448, 16.5]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_weight_that_is_not_finite_reaches_every_rank(group, device, scaling):
    pair = Pair(Bag(*[(6, 200)] * 3), line(group, device), reshard_after_forward=True)
    pair.enable(scaling, scaling)
    for first, second in [(math.nan, math.inf), (1, 1)]:
        for side in (pair.twin, pair.run):
            if group.rank() == 1:
                local(side.shards["bag.w0"])[0, 130] = first
                local(side.shards["bag.w1"])[0, 130] = second
        pair.train(1)
    pair.check()
    seen = dict(pair.run.notes)
    for name in ("bag.w0", "bag.w1"):
        assert seen[f"{name} in the backward of forward 1"][3, 130].isnan()
        assert seen[f"{name} in forward 2"].isfinite().all()
    assert seen["bag.w2 in forward 1"].isfinite().all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_gradient_that_is_not_finite_reaches_its_owner(group, device, scaling):
    pair = Pair(Bag(*[(6, 200)] * 3), line(group, device)).enable(scaling, scaling)
    poisoned = pair.batch()
    if group.rank() == 1:
        poisoned[0][::3, 130] = math.nan
        poisoned[1][::3, 130] = -math.inf
    for batch in (poisoned, None):
        pair.forward(batch)
        pair.backward()
        for side in (pair.twin, pair.run):
            side.optimizer.zero_grad()
    pair.check()
    seen = dict(pair.run.notes)
    for name in ("bag.w0", "bag.w1"):
        assert not seen[f"{name}.grad after backward 1"][0, 130].isfinite()
        assert seen[f"{name}.grad after backward 2"].isfinite().all()
    assert seen["bag.w2.grad after backward 1"].isfinite().all()


@pytest.mark.ranks(2)
def test_a_grad_scaler_changes_nothing_else(group, device):
    pair = Pair(Net(), line(group, device), FP16).enable()
    scaler = torch.amp.GradScaler(device, init_scale=64)
    for _ in range(2):
        pair.forward()
        pair.twin.backward(scale=64)
        pair.run.backward(scale=scaler.scale(torch.ones((), device=device)))
        for shard in pair.twin.parameters():
            shard.grad /= 64
        scaler.step(pair.run.optimizer)
        scaler.update()
        # With no gradients left, the run's step only takes notes.
        pair.run.optimizer.zero_grad()
        pair.step()
    pair.check()
    assert scaler.get_scale() == 64


@pytest.mark.ranks(3)
@pytest.mark.parametrize("where", ["one rank's term", "the sum"])
def test_every_rank_skips_a_step_that_overflows(group, device, where):
    """Only rank 0's shard of the gradient overflows."""
    model = Pair(Bag((6, 40)), line(group, device), FP16).enable().model
    # Without a division, three terms of 32,768 exceed fp16.
    model.set_gradient_divide_factor(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    before = local(model.bag.w0).clone()
    ones = torch.ones(6, 40, device=device)
    large = ones.clone()
    large[0, 0] = 32 if where == "the sum" else [1, 1, 64][group.rank()]
    shards = []
    for gradient in (large, ones):
        scaler.scale(model(gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        shards.append(local(model.bag.w0).clone())
    assert scaler.get_scale() == 512
    assert_same(shards[0], before)
    assert_same(shards[1], before - 3)
