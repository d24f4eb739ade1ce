"""With 448 in its group, a 17 lies halfway between the codes 16 and 18, and rounds to 16."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm import Recipe
from samples import all_gather_single, assert_same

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


def move_each_way(x, recipe, group, torch_seed=0):
    torch.manual_seed(torch_seed)
    return [
        fp8comm.quantize(x, recipe).dequantize(x.dtype),
        fp8comm.all_gather(x, recipe, group=group),
        fp8comm.all_to_all(x, recipe, group=group),
        fp8comm.all_reduce(x.clone(), recipe, op="avg", group=group),
        fp8comm.broadcast(x.clone(), 0, recipe, group=group),
    ]


@pytest.mark.ranks(2)
def test_the_seeds_fix_the_draws_on_any_device(group, device):
    x = halfway(2000, device)
    results = move_each_way(x, STOCHASTIC, group)
    on_the_host = move_each_way(x.cpu(), STOCHASTIC, group)
    reseeded = move_each_way(x, Recipe(stochastic=True, seed=6), group)
    of_another_run = move_each_way(x, STOCHASTIC, group, torch_seed=1)
    states = [None, None]
    dist.all_gather_object(states, torch.get_rng_state(), group)
    assert torch.equal(*states), "ranks with one seed took different amounts from the generator"
    # The source of the broadcast keeps its own.
    for i in range(4 if group.rank() == 0 else 5):
        assert_unbiased(results[i])
        assert_same(results[i], on_the_host[i])
        assert not torch.equal(results[i], reseeded[i])
        assert not torch.equal(results[i], of_another_run[i])
    assert not torch.equal(*results[2].chunk(2)), "two senders drew alike"


@pytest.mark.ranks(2)
def test_an_average_is_right_in_the_long_run(group, device):
    x = halfway(1, device)[0]

    def total(recipe, calls):
        torch.manual_seed(0)
        means = [fp8comm.all_reduce(x.clone(), recipe, op="avg", group=group) for _ in range(calls)]
        return torch.stack(means)[:, 1].cpu()

    drawn, again, nearest = total(STOCHASTIC, 100), total(STOCHASTIC, 20), total(Recipe(), 1)
    assert drawn.sum().item() == pytest.approx(1700, abs=35)
    assert_same(again, drawn[:20])
    assert nearest.item() == 16


def compressed_gather(x, group):
    whole = x.new_empty(2 * len(x), 2)
    with fp8comm.compress(STOCHASTIC, collectives=["all_gather"], min_bytes=0):
        all_gather_single(whole, x, group=group)
    return whole


def compiled_gather(x, group):
    function = torch.compile(fp8comm.all_gather, fullgraph=True, backend="aot_eager")
    return function(x, STOCHASTIC, group=group)


ROUNDINGS = {
    "quantize": lambda x, _: fp8comm.quantize(x, STOCHASTIC).dequantize(x.dtype),
    "all_gather": lambda x, group: fp8comm.all_gather(x, STOCHASTIC, group=group),
    "all_to_all": lambda x, group: fp8comm.all_to_all(x, STOCHASTIC, group=group),
    "reduce_scatter": lambda x, group: fp8comm.reduce_scatter(x, STOCHASTIC, group=group),
    "compress": compressed_gather,
    "compiled": compiled_gather,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_checkpoint_recomputes_the_same_draws(group, device, name, reentrant):
    """The gradient of a factor is what it multiplied, as backward saw it."""
    x, rounding = halfway(1000, device), ROUNDINGS[name]
    earlier = rounding(x, group)
    factors = torch.ones_like(earlier, requires_grad=True)
    result = checkpoint(lambda f: f * rounding(x, group), factors, use_reentrant=reentrant)
    result.sum().backward()
    assert_same(factors.grad, result.detach())
    assert not torch.equal(result, earlier)


@pytest.mark.ranks(2)
def test_only_a_stochastic_call_that_is_accepted_advances_the_generator(group, device):
    x, before = halfway(4, device), torch.get_rng_state()
    with pytest.raises(ValueError, match="two dimensions"):
        fp8comm.quantize(x[0], Recipe("tile", stochastic=True))
    with pytest.raises(ValueError, match="add up to 4"):
        fp8comm.reduce_scatter(x, STOCHASTIC, sizes=[1, 2], group=group)
    fp8comm.quantize(x)
    fp8comm.all_reduce(x, group=group)
    assert torch.equal(torch.get_rng_state(), before)
