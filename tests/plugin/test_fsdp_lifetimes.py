"""No scale outlives its weights, and no shard its parameter."""

import gc

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef

import fp8comm
from fsdp_models import line
from fsdp_reference import local

SPANNING = pytest.mark.parametrize("scaling", ["tensor", "tile"])


def linear(mesh, **recipes):
    model = nn.Linear(16, 16, bias=False, device=mesh.device_type)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    fp8comm.fsdp.enable(model, **{"weights": "block"} | recipes)
    return model


def put(model, value):
    model.reshard()
    local(model.weight).fill_(value)
    # Only before a forward do FSDP2's gathers wait for the current stream.
    if model.weight.is_cuda:
        torch.cuda.synchronize()


@pytest.mark.ranks(2)
@SPANNING
def test_backward_never_takes_another_forwards_scales(group, device, scaling):
    model = linear(line(group, device), weights=scaling)
    x = torch.ones(1, 16, device=device, requires_grad=True)
    put(model, 4)
    loss = model(x).sum()
    put(model, 1)
    with torch.no_grad():
        model(x)
    put(model, 4)
    loss.backward()
    assert x.grad.unique().tolist() == [64]


@pytest.mark.ranks(2)
@SPANNING
def test_a_weight_that_grows_before_backward_is_not_clipped(group, device, scaling):
    """Stock FSDP2's backward gathers the new weight too."""
    model = linear(line(group, device), weights=scaling)
    x = torch.ones(1, 16, device=device, requires_grad=True)
    put(model, 1)
    loss = model(x).sum()
    put(model, 2)
    loss.backward()
    assert x.grad.unique().tolist() == [32]


@pytest.mark.ranks(2)
@SPANNING
def test_a_forward_inside_another_backward_measures(group, device, scaling):
    model = linear(line(group, device), weights=scaling)
    seen = []
    for value in (1, 4, 16):
        put(model, value)
        y = torch.ones(1, device=device, requires_grad=True) * 2
        y.register_hook(lambda _: seen.append(model(torch.eye(16, device=device))[0, 0].item()))
        y.backward()
    assert seen == [1, 4, 16]


@pytest.mark.ranks(2)
def test_replaced_shards_are_freed_at_once(group, device):
    model = linear(line(group, device))
    model(torch.ones(1, 16, device=device)).sum().backward()
    model.zero_grad()
    old = StorageWeakRef(local(model.weight).untyped_storage())
    model.to(torch.bfloat16)
    gc.collect()
    assert old.expired()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("enabled_again", [False, True], ids=["forward", "enable"])
def test_a_cast_does_not_lose_an_accumulated_gradient(group, device, enabled_again):
    model = linear(line(group, device))
    x = torch.ones(1, 16, device=device)
    model.set_requires_gradient_sync(False)
    model(x).sum().backward()
    model.set_requires_gradient_sync(True)
    model.bfloat16()
    with pytest.raises(RuntimeError, match="weight has an accumulated gradient"):
        fp8comm.fsdp.enable(model) if enabled_again else model.unshard()
    model.float()
    model.unshard()  # Older versions of FSDP2 read the dtypes anew only here.
    model(x).sum().backward()
    assert local(model.weight.grad).unique().tolist() == [2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("make", "message"),
    [(nn.Embedding, "weight was cast"), (nn.Linear, "modified by an inplace")],
    ids=["unsaved weight", "saved weight"],
)
def test_a_backward_cannot_cross_a_cast(group, device, make, message):
    model = make(16, 16, device=device)
    fully_shard(model, mesh=line(group, device), reshard_after_forward=True)
    fp8comm.fsdp.enable(model, include=["weight"])
    x = torch.ones(1, 16, device=device, requires_grad=True)
    loss = model(x.long() if make is nn.Embedding else x).sum()
    model.bfloat16()
    with pytest.raises(RuntimeError, match=message):
        loss.backward()


@pytest.mark.ranks(1, 2)
def test_exact_weights_after_a_gather_in_another_dtype(group, device):
    model = linear(line(group, device))
    eye = torch.eye(16, device=device)
    model(eye).sum().backward()
    model.bfloat16()
    with torch.no_grad():
        model(eye.bfloat16())
    model.float()
    put(model, 1 + 2**-20)
    fp8comm.fsdp.enable(model, weights=None)
    assert model(eye).unique().tolist() == [1 + 2**-20]


@pytest.mark.ranks(1)
@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="it came in PyTorch 2.13")
def test_recovery_from_a_backward_that_raised(group, device):
    model = linear(line(group, device), weights="tensor")
    x = torch.ones(1, 16, device=device, requires_grad=True)
    put(model, 1)
    output = model(x)
    output.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    with pytest.raises(RuntimeError, match=r"in its forward or backward; .*reset_iter_state\(\)"):
        fp8comm.fsdp.enable(model)
    model.reset_iter_state()
    put(model, 4)
    model(x).sum().backward()
    assert x.grad.unique().tolist() == [64]
    fp8comm.fsdp.enable(model)
