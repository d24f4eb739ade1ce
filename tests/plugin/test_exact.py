"""fp8comm.exact, and when a model's own parameters are the masters."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm.fsdp import enable
from fsdp_models import Net, initialized, line
from fsdp_pair import BF16, FP32, traffic
from fsdp_reference import local
from samples import assert_all_same, assert_same, noise


def sharded(group, device, **options):
    model = initialized(Net()).to(device)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=line(group, device), mp_policy=BF16, **options)
    return model


def loss_of(model):
    device = next(model.parameters()).device
    return model(*(x.to(device) for x in model.batch(dist.get_rank())))


def step(model):
    """The loss and the gradients."""
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    return [loss.detach(), *(local(p.grad) for p in model.parameters())]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "settings",
    [{}, {"grads": None, "exempt": ["*.0.up.*"]}, {"weights": "tensor", "include": ["head.*"]}],
    ids=["bare", "weights alone", "included head"],
)
def test_stocks_bits_inside_and_every_setting_back_after(group, device, settings):
    model = sharded(group, device)
    stock = step(model)
    enable(model, **settings)
    enable(model.blocks[1], weights="mx", grads="row")
    start = traffic()
    usual = step(model)
    sent = traffic() - start

    with fp8comm.exact(model):
        with fp8comm.exact(model.blocks[0]), fp8comm.exact(model):
            innermost = step(model)
        inside = step(model)
    again = step(model)
    sent_in_all = traffic() - start
    failing = model.head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), fp8comm.exact(model), failing:
        loss_of(model)
    with fp8comm.exact(model):
        retried = step(model)
    after = step(model)

    assert usual[0] != stock[0]
    assert_all_same(innermost + inside + retried, stock * 3)
    assert_all_same(again + after, usual + usual)
    assert sent_in_all == sent + sent


@pytest.mark.ranks(2)
def test_evaluation_outside_it_sees_what_training_sees(group, device):
    model = sharded(group, device)
    enable(model)
    trained = step(model)[0]
    with torch.no_grad():
        assert_same(loss_of(model.eval()), trained)


@pytest.mark.ranks(2)
def test_a_module_within_a_unit_is_enough(group):
    model = sharded(group, "cpu")
    stock = step(model)
    enable(model.blocks[0])
    with fp8comm.exact(model.blocks[0].up):
        assert_all_same(step(model), stock)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_first", [False, True])
def test_an_enable_inside_takes_effect_at_the_end(group, is_first):
    model, twin = sharded(group, "cpu"), sharded(group, "cpu")
    stock = step(model)
    if not is_first:
        enable(model)
    enable(twin, weights="row")
    with fp8comm.exact(model):
        enable(model, weights="row")
        assert_all_same(step(model), stock)
    assert_all_same(step(model), step(twin))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_exact", [False, True])
def test_a_baseline_in_inference_mode_before_training(group, device, is_exact):
    model, twin = sharded(group, device), sharded(group, device)
    enable(model)
    enable(twin)
    with fp8comm.exact(model) if is_exact else contextlib.nullcontext(), torch.inference_mode():
        loss_of(model)
    model.reshard()
    assert_all_same(step(model), step(twin))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_between_a_forward_and_its_backward(group, device, mode):
    """As when a trainer scores a batch with the exact weights before it steps."""
    model = sharded(group, device)
    stock = step(model)
    enable(model, include=["*"])
    usual = step(model)
    model.zero_grad()
    loss = loss_of(model)
    with fp8comm.exact(model), getattr(torch, mode)():
        exact = loss_of(model)
    loss.backward()
    assert_same(exact, stock[0])
    assert_all_same([local(p.grad) for p in model.parameters()], usual[1:])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("forward_inside", [False, True])
def test_a_backward_cannot_see_other_weights_than_its_forward(group, forward_inside):
    model = sharded(group, "cpu")
    enable(model)
    step(model)
    around_forward, around_backward = fp8comm.exact(model), contextlib.nullcontext()
    if not forward_inside:
        around_forward, around_backward = around_backward, around_forward
    with around_forward:
        loss = loss_of(model)
    with around_backward, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_ddp_and_compress_are_suspended(group, device):
    ours, stock = (
        DistributedDataParallel(initialized(nn.Linear(128, 64)).to(device), process_group=group)
        for _ in range(2)
    )

    def gradient(model):
        model.zero_grad()
        model(noise(4, 128, dtype=torch.float32, seed=group.rank()).to(device)).sum().backward()
        return model.module.weight.grad

    fp8comm.ddp.enable(ours)
    expected, usual = gradient(stock), gradient(ours)
    with fp8comm.compress(group=group, min_bytes=0), fp8comm.exact(ours.module):
        inside = [gradient(ours), gradient(stock)]
    assert_all_same([*inside, gradient(ours)], [expected, expected, usual])
    assert not torch.equal(usual, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gathered_activations_are_exact(group, device, compiled):
    style = fp8comm.tp.PrepareFp8Input(
        input_layouts=Shard(0), desired_input_layouts=Replicate(), use_local_output=True
    )
    model = parallelize_module(nn.Sequential(nn.ReLU()), line(group, device), style)
    call = torch.compile(model, backend="aot_eager") if compiled else model
    whole = noise(8, 128).abs().to(device)
    own = whole.chunk(2)[group.rank()]
    before = call(own)
    with fp8comm.exact(model):
        inside = call(own)
    assert_all_same([inside, call(own)], [whole, before])
    assert not torch.equal(before, whole)


def test_it_takes_any_module_and_nothing_else():
    with fp8comm.exact(nn.Linear(2, 2)) as value:
        assert value is None
    with pytest.raises(TypeError, match="exact: model is a list"), fp8comm.exact([]):
        pass


@pytest.mark.ranks(2)
def test_it_is_refused_during_forward(group):
    model = sharded(group, "cpu")
    enable(model)
    model.head.register_forward_pre_hook(lambda *_: fp8comm.exact(model).__enter__())
    with pytest.raises(RuntimeError, match="exact: Net is in its forward or backward"):
        loss_of(model)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("reshard", [None, 2])
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "frozen"])
def test_a_forward_without_gradients_leaves_the_masters(group, device, reshard, how):
    model = initialized(nn.Linear(128, 64, bias=False)).to(device).requires_grad_(how != "frozen")
    master = model.weight.detach().clone()
    fully_shard(model, mesh=line(group, device), mp_policy=FP32, reshard_after_forward=reshard)
    enable(model)
    with getattr(torch, how, torch.enable_grad)():
        seen = model(torch.eye(128, device=device)).T
    assert isinstance(model.weight, DTensor)
    assert_same(model.weight.full_tensor().detach(), master)
    assert not torch.equal(seen, master)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["unshard", "reshard_after_forward"])
def test_weights_that_were_asked_to_stay_serve_any_count_of_forwards(group, how):
    """As in generation, which ends earlier on some ranks."""
    model = initialized(nn.Linear(128, 64))
    options = {} if how == "unshard" else {how: False}
    enable(fully_shard(model, mesh=line(group, "cpu"), **options))
    if how == "unshard":
        model.unshard()
    with torch.no_grad():
        first, *others = (model(torch.ones(1, 128)) for _ in range(2 + group.rank()))
    assert_all_same(others, [first] * len(others))


class Twice(nn.Linear):
    def twice(self, x):
        return nn.functional.linear(self(x), self.weight)


@pytest.mark.ranks(2)
def test_a_registered_method_that_calls_forward(group):
    model, x = initialized(Twice(128, 128, bias=False)), torch.ones(1, 128)
    enable(fully_shard(model, mesh=line(group, "cpu")))
    register_fsdp_forward_method(model, "twice")
    with torch.no_grad():
        actual = model.twice(x)
        assert isinstance(model.weight, DTensor)
        assert_same(actual, model(model(x)))
