"""e2m5, e2m3 and e2m1, which exist on the wire alone."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8comm
import reference
from fp8comm import Recipe
from fp8comm.tp import PrepareFp8Input
from fsdp_models import grid, line
from samples import assert_same, counted, noise, shard

E2M5 = Recipe("block", "e2m5")
RECIPES = {"e2m5": E2M5, "e2m3": "fp6", "e2m1": "fp4"}
each_format = pytest.mark.parametrize("name", RECIPES)


def over_the_wire(x, name):
    return reference.over_the_wire(x, Recipe("mx" if name == "e2m1" else "block", name))


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def error_of(result, exact):
    return ((result.cpu() - exact).norm() / exact.norm()).item()


def test_names_of_formats_and_recipes():
    assert Recipe(dtype="e4m3") == Recipe()
    assert Recipe(dtype="e5m2").dtype == torch.float8_e5m2
    assert [Recipe(dtype=name).dtype for name in RECIPES] == list(RECIPES)
    with pytest.raises(ValueError, match=r"dtype is 'e3m4'; .*'e2m5', 'e2m3' or 'e2m1'"):
        Recipe(dtype="e3m4")
    with pytest.raises(ValueError, match=r"'fp5'.*mx, or fp6, or fp4"):
        fp8comm.quantize(torch.ones(4), "fp5")


@pytest.mark.ranks(1, 3)
@each_format
@pytest.mark.parametrize("dim", [0, 1])
def test_a_gather_has_the_bits_of_the_whole(group, device, dim, name):
    whole = noise(6, 384)
    # The first shard then ends inside a byte.
    sizes = None if dim == 0 or group.size() == 1 else [101, 0, 283]
    x = shard(whole, group, device, sizes, dim)
    gathered = fp8comm.all_gather(x, RECIPES[name], dim=dim, sizes=sizes, group=group)
    assert_same(gathered, over_the_wire(whole, name).to(whole.dtype))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("recipe", "bits", "error"),
    [
        ("block", 8.25, 0.026),
        (E2M5, 8.25, 0.0065),
        ("fp6", 6.25, 0.027),
        ("fp4", 4.25, 0.115),
        (Recipe("block", "e5m2"), 8.25, 0.051),
    ],
)
def test_the_manuals_table_of_bits_and_errors(group, device, recipe, bits, error):
    whole = gaussian(128, 512)
    with counted(group) as added:
        gathered = fp8comm.all_gather(shard(whole, group, device), recipe, group=group)
    assert 32 * added["wire_bytes"] / added["original_bytes"] == pytest.approx(bits, abs=0.01)
    assert error_of(gathered, whole) == pytest.approx(error, rel=0.04)


@pytest.mark.ranks(3)
@each_format
def test_a_reduce_scatter_rounds_each_other_rank_once(group, device, name):
    inputs, rank = [gaussian(6, 256, seed=seed) for seed in range(3)], group.rank()
    result = fp8comm.reduce_scatter(inputs[rank].to(device), RECIPES[name], group=group)
    terms = [x if sender == rank else over_the_wire(x, name) for sender, x in enumerate(inputs)]
    assert_same(result, sum(terms).chunk(3)[rank])


@pytest.mark.ranks(2)
@each_format
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_group(group, device, bad, name):
    x, spoiled = torch.ones(2, 256, device=device), 32 if name == "e2m1" else 128
    x[0, 130] = bad if group.rank() == 1 else 1
    for result in (
        fp8comm.all_gather(x, RECIPES[name], group=group)[2:],
        fp8comm.all_reduce(x.clone(), RECIPES[name], group=group),
    ):
        assert result[0, 128 : 128 + spoiled].isnan().all()
        assert result.isnan().sum() == spoiled


@pytest.mark.ranks(2)
@each_format
def test_no_tensor_holds_its_codes(group, device, name):
    x, recipe = noise(2, 128).to(device), RECIPES[name]
    for call in (
        lambda: fp8comm.quantize(x, recipe),
        lambda: fp8comm.all_gather(x, recipe, group=group, keep_fp8=True),
        lambda: fp8comm.ScaledTensor(x.to(torch.uint8), x[:, :1].float(), recipe),
    ):
        with pytest.raises(ValueError, match=f"no tensor can hold codes of {name}"):
            call()


@pytest.mark.ranks(2)
@each_format
def test_fsdp_gathers_weights_in_it(group, device, name):
    torch.manual_seed(0)
    model = nn.Linear(256, 63, bias=False)
    expected = over_the_wire(model.weight, name)
    fully_shard(model.to(device), mesh=line(group, device))
    fp8comm.fsdp.enable(model, weights=RECIPES[name])
    model.unshard()
    assert_same(model.weight.detach(), expected)
    model.reshard()


@pytest.mark.ranks(2)
def test_a_step_with_fp6_and_fp4_sends_about_a_third(group, device):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2))).to(device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    for module in (*model, model):
        fully_shard(module, mesh=line(group, device), mp_policy=policy)
    fp8comm.fsdp.enable(model, weights="fp6", grads="fp4")
    with counted(group) as added:
        model(gaussian(4, 256).to(device)).sum().backward()
    # Two gathers of 6.25 bits and a reduction of 4.25, over three times 16.
    assert added["wire_bytes"] / added["original_bytes"] == pytest.approx(0.349, abs=0.002)


@pytest.mark.ranks(2)
def test_ddp_averages_gradients_in_fp4(group, device):
    model = DistributedDataParallel(nn.Linear(256, 64, bias=False).to(device), process_group=group)
    fp8comm.ddp.enable(model, grads="fp4")
    inputs = [gaussian(64, 256, seed=seed) for seed in range(2)]
    # The gradient is then the input.
    model(inputs[group.rank()].to(device)).trace().backward()
    assert 0.1 < error_of(model.module.weight.grad, sum(inputs) / 2) < 0.16


@pytest.mark.ranks(2)
def test_a_compiled_gather_takes_the_name(group, device):
    whole = noise(6, 384)
    gather = torch.compile(
        lambda x: fp8comm.all_gather(x, "fp6", group=group), backend="aot_eager", fullgraph=True
    )
    assert_same(gather(shard(whole, group, device)), over_the_wire(whole, "e2m3").to(whole.dtype))


@pytest.mark.ranks(2)
@each_format
def test_the_other_calls_that_take_a_recipe(group, device, name):
    whole, recipe, rank = gaussian(4, 256), RECIPES[name], group.rank()
    own, rounded = shard(whole, group, device), over_the_wire(whole, name)

    copy = whole.to(device, copy=True)
    fp8comm.broadcast(copy, 0, recipe=recipe, group=group)
    exchanged = fp8comm.all_to_all(own, recipe, group=group)
    with fp8comm.compress(recipe, collectives=["all_gather"], min_bytes=0):
        dist.all_gather_into_tensor(compressed := own.new_empty(4, 256), own, group=group)
    style = PrepareFp8Input(
        input_layouts=Shard(0), desired_input_layouts=Replicate(), recipe=recipe
    )
    prepared = parallelize_module(nn.Identity(), line(group, device), style)(own).to_local()

    assert_same(copy, rounded if rank else whole)
    assert_same(exchanged[1 - rank], rounded[2 - rank])
    assert_same(compressed, rounded)
    assert_same(prepared, rounded)


@pytest.mark.ranks(4)
def test_hsdp_with_fp6_and_fp4(group, device):
    torch.manual_seed(0)
    model = nn.Linear(256, 64, bias=False)
    expected = over_the_wire(model.weight, "e2m3")
    fully_shard(model.to(device), mesh=grid(device, 2, 2))
    fp8comm.enable(model, weights="fp6", grads="fp4")
    inputs = [gaussian(64, 256, seed=seed) for seed in range(4)]
    model(inputs[group.rank()].to(device)).trace().backward()
    gradient = model.weight.grad.full_tensor()
    model.unshard()
    assert_same(model.weight.detach(), expected)
    assert 0.1 < error_of(gradient, sum(inputs) / 4) < 0.2
