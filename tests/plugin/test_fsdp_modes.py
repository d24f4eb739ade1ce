"""FSDP under PyTorch's dispatch modes: selective checkpointing, dry runs and the memory tracker."""

import contextlib
import functools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8comm
from fsdp_models import Net, line
from fsdp_pair import BF16, traffic
from fsdp_reference import local
from logs import logged
from samples import assert_all_same


def sharded(mesh, nested=False):
    with torch.device(mesh.device_type):
        model = Net(hidden=128, inner=256)
    for block in model.blocks:
        for unit in (block.up, block) if nested else (block,):
            fully_shard(unit, mesh=mesh, mp_policy=BF16)
    return fully_shard(model, mesh=mesh, mp_policy=BF16)


def batch(device):
    return torch.arange(6, device=device), torch.ones(6, 37, device=device)


def saving_matmuls(function, *arguments):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", ["auto", "tensor"])
@pytest.mark.parametrize("around", ["the outer unit", "its forward"])
def test_selective_checkpointing_around_a_nested_unit(group, device, weights, around):
    results = []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        model, options = sharded(line(group, device), nested=True), {}
        fp8comm.fsdp.enable(model, weights=weights)
        if checkpointed and around == "the outer unit":
            options["call"] = saving_matmuls
        elif checkpointed:
            for block in model.blocks:
                block.forward = functools.partial(saving_matmuls, block.forward)
        for _ in range(2):
            model(*batch(device), **options).backward()
        results.append([local(p.grad) for p in model.parameters()])
    assert_all_same(*results)


def tracked_peak(mesh, enabled):
    model = sharded(mesh)
    if enabled:
        fp8comm.fsdp.enable(model)
    optimizer, inputs = torch.optim.AdamW(model.parameters()), batch(mesh.device_type)
    tracker = FSDPMemTracker(model, optimizer)
    tracker.track_inputs(inputs)
    with tracker:
        for _ in range(2):
            model(*inputs).backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.reset_mod_stats()
    peaks = tracker.get_tracker_snapshot("peak")
    return max(peak["Total"] for where, peak in peaks.items() if where.type == mesh.device_type)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fake", [False, True], ids=["real", "fake"])
def test_the_memory_tracker(group, device, fake):
    mesh = line(group, device)
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else contextlib.nullcontext():
        # The first run also fills DTensor's caches, which the tracker may count.
        _, ours, stock = (tracked_peak(mesh, enabled) for enabled in (False, True, False))
    assert ours == pytest.approx(stock, rel=0.1)


@pytest.mark.ranks(2)
def test_a_dry_run_logs_what_a_real_one_would_and_sends_nothing(group, device):
    mesh, before = line(group, device), traffic()
    with logged() as messages:
        fp8comm.fsdp.enable(sharded(mesh))
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = sharded(mesh)
            fp8comm.fsdp.enable(model)
            optimizer = fp8comm.optim.AdamW(model.parameters())
            model(*batch(device)).backward()
            optimizer.step()
    assert messages[:1] == messages[1:]
    assert len(optimizer.state) == len(list(model.parameters()))
    assert traffic() == before
