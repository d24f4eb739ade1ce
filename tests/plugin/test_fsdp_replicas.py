"""The all-reduce among replicas, under HSDP and the replicate() that is built on FSDP2."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard

import fp8comm
from fp8comm._compat.fsdp import all_reduce_hook
from fp8comm.fsdp import enable
from fsdp_models import Bag, Net, grid, initialized, line
from fsdp_pair import BF16, FP16, FP32, Pair
from fsdp_reference import from_every_rank, local
from samples import SCALINGS, assert_same, counted, fallbacks

pytestmark = pytest.mark.ranks(4)

# The replicas and the shards of a mesh. None stands for replicate().
LAYOUTS = {"2 x 2": (2, 2), "4 x 1": (4, 1), "replicate": None}
EACH_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)
# PyTorch has a setter for the all-reduce from 2.16. Before, fp8comm intercepts the call.
EACH_ENTRY = pytest.mark.parametrize(
    "entry", ["intercepted"] + ["setter"] * hasattr(FSDPModule, "set_custom_all_reduce")
)
SHAPES = (40, 130), (77,), (9, 256)


def entering_by(entry):
    return mock.patch.object(
        all_reduce_hook, "has_all_reduce_setter", return_value=entry == "setter"
    )


def spread(module, layout, group, device, policy=FP32, **options):
    module.to(device)
    if layout == "replicate":
        return replicate(module, mesh=line(group, device), mp_policy=policy, **options)
    return fully_shard(module, mesh=grid(device, *LAYOUTS[layout]), mp_policy=policy, **options)


def bag(layout, group, device, policy=FP32, shapes=SHAPES, **options):
    return spread(initialized(Bag(*shapes)), layout, group, device, policy, **options)


def terms(rank, step=0, shapes=SHAPES):
    return Bag(*shapes).batch(1000 * step + 10 * rank)


def backward(model, device, own=None):
    """`own` are this rank's gradients."""
    own = own or terms(dist.get_rank(), shapes=model.shapes)
    model(*(x if x is None else x.to(device) for x in own)).backward()


def gradients(model):
    """The whole ones, without any call of fp8comm's."""
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return {name: grad.full_tensor().cpu() for name, grad in found.items()}


def fresh_gradients(model, device, own=None):
    model.zero_grad()
    backward(model, device, own)
    return gradients(model)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_same_everywhere(tensors, group):
    for first, *others in from_every_rank(tensors, group).values():
        for other in others:
            assert_same(other, first)


@pytest.mark.parametrize("shape", [(2, 2), (4, 1)], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_every_bit_follows_the_contract(group, device, shape, scaling):
    """The shards are uneven, one is empty, one is of columns, and one has nothing to gain."""
    model = Bag((261, 130), (77,), (0, 8), (1, 300), (6, 200), (2, 1), (16, 128))
    pair = Pair(model, grid(device, *shape), dim_of=lambda p: int(p.shape == (6, 200)))
    pair.enable(None, scaling, exempt=["bag.w6"]).train().check()


@EACH_ENTRY
@pytest.mark.parametrize("all_reduce", [True, False], ids=["each time", "last"])
def test_microbatches_with_unused_parameters(group, device, entry, all_reduce):
    pair = Pair(Bag(*SHAPES), grid(device, 2, 2)).enable(None)
    with entering_by(entry):
        for step, unused in enumerate([0, 2, None]):
            own = terms(group.rank(), step)
            for last in (False, True):
                pair.forward([None if i == unused else x for i, x in enumerate(own)])
                pair.backward(all_reduce=all_reduce or last)
            pair.step()
    pair.check()


@EACH_ENTRY
@pytest.mark.parametrize("policy", [BF16, FP16], ids=["bf16", "fp16"])
def test_replicate_trains_as_hsdp_with_shards_of_one_rank(group, device, entry, policy):
    results = []
    for layout in ("4 x 1", "replicate"):
        model = initialized(Net(1))
        for unit in (*model.blocks, model):
            spread(unit, layout, group, device, policy)
        enable(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with entering_by(entry), counted(None) as added:
            for step in range(2):
                optimizer.zero_grad()
                model(*(x.to(device) for x in model.batch(10 * step + group.rank()))).backward()
                optimizer.step()
        results.append(({n: local(p).cpu() for n, p in model.named_parameters()}, added))
    (expected, hsdp_traffic), (actual, traffic) = results
    assert_same_everywhere(actual, group)
    for name in expected:
        assert_same(actual[name], expected[name])
    assert traffic == hsdp_traffic
    assert traffic["original_bytes"] > 1.8 * traffic["wire_bytes"]


@EACH_LAYOUT
def test_replicas_stay_equal_with_other_seeds_and_stochastic_rounding(group, device, layout):
    model = bag(layout, group, device)
    enable(model, weights=None, grads=fp8comm.Recipe(stochastic=True))
    torch.manual_seed(group.rank())
    draws = [fresh_gradients(model, device) for _ in range(16)]
    assert_same_everywhere(draws[0], group)
    mean = sum(terms(rank)[0].double() for rank in range(4)) / 4
    # The draws are unbiased and independent, so 16 of them have a quarter of the error.
    averaged = sum(draw["bag.w0"] for draw in draws) / 16
    assert 0 < error(averaged, mean) < 0.3 * error(draws[0]["bag.w0"], mean)


@EACH_LAYOUT
@pytest.mark.parametrize("skip", [None, "set_requires_all_reduce", "set_requires_gradient_sync"])
def test_the_error_does_not_grow_with_the_microbatches(group, device, layout, skip):
    shapes, steps = [(16, 256)], 32
    model = bag(layout, group, device, shapes=shapes)
    enable(model)
    with counted(None) as added:
        for step in range(steps):
            if skip:
                getattr(model, skip)(step == steps - 1)
            backward(model, device, terms(group.rank(), step, shapes))
    ours = gradients(model)
    assert_same_everywhere(ours, group)
    total = sum(terms(r, s, shapes)[0].double() for r in range(4) for s in range(steps)) / 4
    # One rounding to e4m3 leaves about 0.025. There are three at most, two of only some terms.
    assert 0.01 < error(ours["bag.w0"], total) < 0.04
    if layout != "2 x 2":
        assert added["collectives"] == 2 * (1 if skip else steps)


@EACH_LAYOUT
@pytest.mark.parametrize("compressed", [False, True], ids=["alone", "in compress"])
def test_exempt_and_pinned_gradients_are_exact(group, device, layout, compressed):
    """Of whole numbers that bf16 holds and FP8 does not, so that any order gives one sum."""
    model = torch.nn.ModuleList(initialized(Bag((8, 128), (8, 128))) for _ in range(2))
    for unit, policy in zip(model, (BF16, FP32), strict=True):
        spread(unit, layout, group, device, policy)
    enable(model, weights=None, exempt=["0.bag.w1"])
    own = [(torch.arange(1024.0).view(8, 128) * (rank + 1) % 31) * 2 for rank in range(4)]
    block = fp8comm.compress(min_bytes=0) if compressed else contextlib.nullcontext()
    with block, fallbacks(None) as reasons:
        for unit in model:
            backward(unit, device, [own[group.rank()]] * 2)
    exact = {name for name, grad in gradients(model).items() if torch.equal(grad, sum(own) / 4)}
    assert exact == {"0.bag.w1", "1.bag.w0", "1.bag.w1"}
    levels = 2 if layout == "2 x 2" else 1
    assert reasons == {"exempt": levels, "pinned": 2 * levels}


@EACH_LAYOUT
def test_exact_and_no_recipe_give_pytorchs_own_gradients(group, device, layout):
    model = bag(layout, group, device, BF16)
    stock = fresh_gradients(model, device)
    enable(model)
    rounded = fresh_gradients(model, device)
    with fp8comm.compress(min_bytes=0), fp8comm.exact(model), counted(None) as added:
        suspended = fresh_gradients(model, device)
    resumed = fresh_gradients(model, device)
    enable(model, grads=None)
    switched_off = fresh_gradients(model, device)
    assert added["collectives"] == 0
    assert not torch.equal(rounded["bag.w0"], stock["bag.w0"])
    for name in stock:
        assert_same(suspended[name], stock[name])
        assert_same(switched_off[name], stock[name])
        assert_same(resumed[name], rounded[name])


@EACH_LAYOUT
@pytest.mark.parametrize("policy", [BF16, FP16], ids=["bf16", "fp16"])
def test_nan_and_inf_reach_every_replica(group, device, layout, policy):
    """Each rank has both in rows of its own, in a rounded gradient and in an exempt one."""
    model = bag(layout, group, device, policy, [(16, 128)] * 3)
    enable(model, exempt=["bag.w1"])
    bad = torch.ones(16, 128)
    bad[group.rank(), 5], bad[8 + group.rank(), 7] = math.nan, -math.inf
    ours = fresh_gradients(model, device, [bad, bad, torch.full((16, 128), 28672.0)])
    for name in ("bag.w0", "bag.w1"):
        assert not ours[name][:4, 5].isfinite().any()
        assert not ours[name][8:12, 7].isfinite().any()
        assert ours[name][4:8].eq(1).all()
    assert ours["bag.w2"].eq(28672).all()


@EACH_LAYOUT
@pytest.mark.parametrize("force_sum", [False, True], ids=["premultiplied", "summed"])
def test_a_divide_factor(group, device, layout, force_sum):
    model = bag(layout, group, device)
    enable(model)
    mean = fresh_gradients(model, device)
    # With one shard and a forced sum, PyTorch before 2.16 divides twice by any other factor.
    factor = 1.0 if force_sum and layout != "2 x 2" else 16.0
    model.set_force_sum_reduction_for_comms(force_sum)
    model.set_gradient_divide_factor(factor)
    for name, grad in fresh_gradients(model, device).items():
        assert_same(grad, mean[name] * 4 / factor)


@EACH_ENTRY
@pytest.mark.parametrize("layout", ["2 x 2", "replicate"])
def test_hooks_see_the_result_and_their_own_calls_are_exact(group, device, layout, entry):
    model = bag(layout, group, device)
    enable(model)
    usual = fresh_gradients(model, device)
    replicas = model.bag.w0.device_mesh.get_group(0)
    sums = []

    def reduce_a_metric(_):
        sums.append(torch.arange(256.0, device=device))
        dist.all_reduce(sums[-1], group=replicas)

    model.set_all_reduce_hook(lambda output: reduce_a_metric(output.neg_()))
    model.bag.w0.register_post_accumulate_grad_hook(reduce_a_metric)
    with entering_by(entry):
        negated = fresh_gradients(model, device)
    for name in usual:
        assert_same(negated[name], -usual[name])
    assert_same(torch.stack(sums).cpu(), torch.arange(256.0).repeat(2, 1) * replicas.size())


@EACH_ENTRY
def test_backward_with_torch_function_switched_off(group, device, entry):
    model = bag("4 x 1", group, device)
    enable(model)
    usual = fresh_gradients(model, device)
    model.zero_grad()
    loss = model(*(x.to(device) for x in terms(group.rank())))
    with entering_by(entry), torch._C.DisableTorchFunction():
        loss.backward()
    assert_same(gradients(model)["bag.w0"], usual["bag.w0"])


def test_a_replaced_all_reduce_function_is_counted(group, device):
    def replacement(tensor, group, op, async_op=False):
        options = dist.AllreduceOptions()
        options.reduceOp = op
        group.allreduce([tensor], options).wait()

    model = bag("4 x 1", group, device)
    stock = fresh_gradients(model, device)
    enable(model)
    patch = mock.patch.object(dist, "all_reduce", replacement)
    with entering_by("intercepted"), patch, fallbacks(grid(device, 4, 1).get_group(0)) as reasons:
        ours = fresh_gradients(model, device)
    assert_same(ours["bag.w0"], stock["bag.w0"])
    assert reasons == {"custom_all_reduce": 2, "vector": 1}


def test_auto_leaves_to_pytorch_what_would_not_shrink(group, device):
    model = bag("replicate", group, device, BF16, [(2, 8), (5,)])
    stock = fresh_gradients(model, device)
    enable(model)
    with counted(group) as added, fallbacks(group) as reasons:
        ours = fresh_gradients(model, device)
    assert_same(ours["bag.w0"], stock["bag.w0"])
    assert reasons == {"no_gain": 1, "vector": 1}
    assert (added["collectives"], added["wire_bytes"], added["original_bytes"]) == (1, 42, 42)


def test_offloaded_replicas(group, device):
    results = []
    for options in ({}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}):
        model = bag("2 x 2", group, device, **options)
        enable(model)
        backward(model, device)
        results.append(local(model.bag.w0.grad).cpu())
    assert_same(*results)
