"""ddp.enable under torch.distributed._composable.replicate(). The oracle is a DDP wrapper."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm.ddp import enable
from fsdp_models import Net, initialized, line
from logs import logged, unquantized
from samples import assert_same, counted, fallbacks

pytestmark = pytest.mark.ranks(2)


def net(device):
    return initialized(Net(2, tied=True)).to(device)


def batch(group, device, step=0):
    return [x.to(device) for x in Net(0).batch(10 * step + group.rank())]


def gradients(model, group, device, microbatches=1):
    model.zero_grad()
    for step in range(microbatches):
        model(*batch(group, device, step)).backward()
    return [p.grad.clone() for p in model.parameters()]


def assert_all_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("when", ["before any forward", "before an evaluation", "after a forward"])
def test_it_averages_as_a_wrapper_does(group, device, when):
    model = net(device)
    wrapper = DistributedDataParallel(copy.deepcopy(model), process_group=group)
    replicate(model, process_group=group)
    results = []
    for each in (model, wrapper):
        if when == "after a forward":
            gradients(each, group, device)
        with logged() as messages:
            enable(each, exempt=iter(["head.weight"]))
        if when == "before an evaluation":
            with torch.no_grad():
                each(*batch(group, device))
        with counted(group) as added, fallbacks(group) as reasons:
            results.append((gradients(each, group, device, 3), messages, added, reasons))
    (ours, *seen), (theirs, *expected) = results
    assert_all_same(ours, theirs)
    assert seen == expected
    assert reasons == {"exempt": 3, "vector": 3 * 6}
    assert added["original_bytes"] > 3 * added["wire_bytes"]


def test_exact_and_the_last_call_switch_it_off(group, device):
    stock = gradients(replicate(net(device), process_group=group), group, device)
    suspended, undone = (replicate(net(device), process_group=group) for _ in range(2))
    enable(suspended)
    with fp8comm.exact(suspended):
        assert_all_same(gradients(suspended, group, device), stock)
    assert not torch.equal(gradients(suspended, group, device)[0], stock[0])
    enable(undone)
    enable(undone, grads=None)
    assert_all_same(gradients(undone, group, device), stock)


def test_a_model_that_gets_its_memory_after_enable(group, device):
    results = []
    for first_device in ("meta", device):
        with torch.device(first_device):
            model = replicate(Net(1), device_mesh=line(group, device))
        with counted(group) as added:
            enable(model)
        assert added["collectives"] == 0
        initialized(model.to_empty(device=device))
        with counted(group) as added:
            results.append(gradients(model, group, device))
        assert added["original_bytes"] > 3 * added["wire_bytes"]
    assert_all_same(*results)


def test_sharded_and_ignored_modules_are_left_out(group, device):
    model = net(device)
    fully_shard(model.blocks[0], mesh=line(group, device))
    replicate(model, ignored_modules=[model.blocks[1].norm], process_group=group)
    with pytest.raises(ValueError, match="matches no parameter"):
        enable(model, exempt=["blocks.0.*"])
    with logged() as messages:
        enable(model)
    with fallbacks(group) as reasons:
        gradients(model, group, device)
    assert reasons == {"vector": 1}
    expected = [{"grads": {"vector": (1, ["blocks.1.up.bias"])}}] * (group.rank() == 0)
    assert list(map(unquantized, messages)) == expected


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_hook_is_refused(group, when):
    model = replicate(nn.Linear(128, 128), process_group=group)
    refusal = pytest.raises(ValueError, match="communication hook allreduce_hook")
    if when == "after":
        enable(model)
    model.register_comm_hook(group, allreduce_hook)
    with refusal:
        model(torch.ones(128)) if when == "after" else enable(model)
