"""With 448 in its group, a 17 lies halfway between the codes 16 and 18, and rounds to 16."""

import pytest
import torch

import fp8comm
from fp8comm import Recipe
from samples import afresh, assert_same

STOCHASTIC = Recipe(stochastic=True, seed=5)


def halfway(rows, device):
    return torch.tensor([448.0, 17.0], device=device).repeat(rows, 1)


def assert_unbiased(result):
    assert set(result[:, 0].tolist()) == {448}
    assert set(result[:, 1].tolist()) == {16, 18}
    assert result[:, 1].mean().item() == pytest.approx(17, abs=0.15)


def test_each_quantize_draws_anew(device):
    x = halfway(1000, device)
    first, second = (fp8comm.quantize(x, STOCHASTIC).dequantize(x.dtype) for _ in range(2))
    assert_unbiased(first)
    assert_unbiased(second)
    assert not torch.equal(first, second)


def move_each_way(x, recipe, group):
    with afresh(group):
        return [
            fp8comm.all_gather(x, recipe, group=group),
            fp8comm.all_to_all(x, recipe, group=group),
            fp8comm.all_reduce(x.clone(), recipe, op="avg", group=group),
            fp8comm.broadcast(x.clone(), 0, recipe, group=group),
        ]


@pytest.mark.ranks(2)
def test_the_seed_fixes_the_draws_on_any_device(group, device):
    x = halfway(2000, device)
    results = move_each_way(x, STOCHASTIC, group)
    on_the_host = move_each_way(x.cpu(), STOCHASTIC, group)
    reseeded = move_each_way(x, Recipe(stochastic=True, seed=6), group)
    # The source of the broadcast keeps its own.
    for i in range(3 if group.rank() == 0 else 4):
        assert_unbiased(results[i])
        assert_same(results[i], on_the_host[i])
        assert not torch.equal(results[i], reseeded[i])
    assert not torch.equal(*results[1].chunk(2)), "two senders drew alike"


@pytest.mark.ranks(2)
def test_an_average_is_right_in_the_long_run(group, device):
    x = halfway(1, device)[0]

    def total(recipe, calls):
        with afresh(group):
            means = [
                fp8comm.all_reduce(x.clone(), recipe, op="avg", group=group) for _ in range(calls)
            ]
        return torch.stack(means)[:, 1].cpu()

    drawn, again, nearest = total(STOCHASTIC, 100), total(STOCHASTIC, 20), total(Recipe(), 1)
    assert drawn.sum().item() == pytest.approx(1700, abs=35)
    assert_same(again, drawn[:20])
    assert nearest.item() == 16
