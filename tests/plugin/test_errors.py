"""Faults that need no signal. test_faults.py has those of a lost rank."""

import mmap
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import fp8comm
from lost_rank import Gain, sharded
from samples import E4M3, E5M2, afresh, assert_refused, counted, temporary


def assert_usable(group, device):
    assert fp8comm.all_gather(torch.ones(4, device=device), group=group).eq(1).all()
    x = torch.ones(4, device=device).to(E4M3)
    dist.all_reduce(x, group=group)
    assert x.float().eq(group.size()).all()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def compressed_all_reduce(x, group):
    with fp8comm.compress(min_bytes=0):
        dist.all_reduce(x, group=group)


@pytest.mark.ranks(2)
def test_sizes_that_overflow(group):
    x = torch.ones(4, 8)
    for function, name in [
        (fp8comm.all_gather, "sizes"),
        (fp8comm.reduce_scatter, "sizes"),
        (fp8comm.all_to_all, "output_split_sizes"),
        (fp8comm.all_to_all, "input_split_sizes"),
    ]:
        refusals = [(x, {name: [n, n]}, ValueError, "beyond the limit") for n in (2**62, 2**70)]
        assert_refused(function, refusals, group)
    assert_usable(group, "cpu")


@pytest.mark.ranks(2)
def test_a_strided_tensor_whose_storage_was_freed(group, device):
    x = freed(torch.ones(8, 64, device=device).t())
    scaled = fp8comm.ScaledTensor(
        torch.ones(8, 64, device=device).to(E4M3).t(),
        fp8comm.quantize(torch.ones(64, 8, device=device)).scale,
        "block",
    )
    freed(scaled.data)
    calls = [
        lambda: fp8comm.quantize(x),
        scaled.dequantize,
        lambda: fp8comm.all_gather(x, group=group),
        lambda: fp8comm.all_gather(scaled, group=group),
        lambda: fp8comm.all_reduce(x, group=group),
        lambda: compressed_all_reduce(x, group),
    ]
    with counted(group) as added:
        for call in calls:
            with pytest.raises(ValueError, match="its storage has 0"):
                call()
    assert added["collectives"] == 0
    assert_usable(group, device)


def held_bytes(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def only_spare(room, device):
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (held_bytes(device) + room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.ranks(2)
def test_no_memory_for_the_workspace(group, device):
    assert_usable(group, device)
    if device == "cuda":
        x = torch.zeros(1 << 29, dtype=torch.bfloat16, device=device)
    else:
        x = torch.frombuffer(mmap.mmap(-1, 1 << 30), dtype=torch.bfloat16)
    before = held_bytes(device)
    with counted(group) as added, only_spare(32 << 20, device):
        for all_reduce in [fp8comm.all_reduce, compressed_all_reduce] * 20:
            with pytest.raises(torch.OutOfMemoryError):
                all_reduce(x, group=group)
    assert added["collectives"] == 0
    assert held_bytes(device) - before < 4 << 20
    assert_usable(group, device)


class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "c10d":
            raise KeyError("not in this mode")
        return function(*arguments, **keywords or {})


@pytest.mark.ranks(2)
def test_a_python_error_within_a_transfer_keeps_its_text(group):
    with afresh(group):
        model = sharded(group, "cpu")
        with Refusing(), pytest.raises(dist.DistBackendError, match=r"#1: .*not in this mode"):
            model(2.0)


@pytest.mark.ranks(4)
def test_a_first_use_waits_for_the_groups_timeout(group):
    with temporary(dist.new_group([0, 1], backend="gloo")) as pair:
        seconds = 0
        if group.rank() == 0:
            pair.set_timeout(timedelta(seconds=0.2))
            start = time.monotonic()
            with pytest.raises(dist.DistBackendError, match="group's first use"):
                fp8comm.all_gather(torch.ones(4), group=pair)
            seconds = time.monotonic() - start
        dist.barrier(group)
    assert seconds < 5


@pytest.mark.ranks(4)
@pytest.mark.parametrize("used", [False, True])
def test_calls_after_an_abort_raise(group, used):
    with temporary(dist.new_group([0, 1])) as pair:
        if pair is None:
            return
        if used:
            assert_usable(pair, "cpu")
        pair.abort()
        for all_reduce in (fp8comm.all_reduce, compressed_all_reduce):
            with pytest.raises(dist.DistBackendError, match="has been aborted"):
                all_reduce(torch.ones(256), group=pair)


# These return the call. PyTorch 2.11 can crash once a thread that ran fully_shard has ended.


def under_compress(group, recipe):
    def call():
        with fp8comm.compress(recipe, min_bytes=0):
            dist.all_reduce(torch.ones(256), group=group, async_op=True).wait()

    return call


def in_fsdp_forward(group, recipe):
    model = fully_shard(Gain("cpu"), mesh=DeviceMesh.from_group(group, "cpu"))
    fp8comm.fsdp.enable(model, weights=recipe)
    return lambda: model(2.0)


def in_fsdp_backward(group, recipe):
    model = fully_shard(Gain("cpu"), mesh=DeviceMesh.from_group(group, "cpu"))
    fp8comm.fsdp.enable(model, grads=recipe)
    return model(2.0).backward


def in_ddp_backward(group, recipe):
    model = DistributedDataParallel(Gain("cpu"), process_group=group)
    fp8comm.ddp.enable(model, grads=recipe)
    loss = model(2.0)
    # The graph does not keep the wrapper alive, and without it backward reduces nothing.
    return lambda _wrapper=model: loss.backward()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "step", [under_compress, in_fsdp_forward, in_fsdp_backward, in_ddp_backward]
)
def test_a_mismatch_is_raised_in_the_thread_that_called(group, step):
    with temporary(dist.new_group([0, 1])) as pair, ThreadPoolExecutor(1) as thread:
        if pair is None:
            return
        recipe = fp8comm.Recipe(dtype=[E4M3, E5M2][pair.rank()])
        call = step(pair, recipe)
        with pytest.raises(
            dist.DistBackendError, match=r"#\d: rank \d and rank \d differ in .*dtype"
        ):
            thread.submit(call).result()
