"""Buffers outlive the streams that use them, and the host waits for none."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from fsdp_models import Net, line
from fsdp_pair import Pair, train
from fsdp_reference import local
from samples import stall

GATHER = ["all_gather_copy_in_stream", "all_gather_stream"]
REDUCE = ["reduce_scatter_stream", "all_reduce_stream"]


def disturb(model, device, slow):
    """In each block, stalls the `slow` streams and fills every stream's free memory with NaN."""
    backend = torch.get_device_module(device)
    context = fully_shard.state(model)._comm_ctx
    streams = {name: getattr(context, name) for name in GATHER + REDUCE}
    streams["compute"] = backend.current_stream()

    def once(*_):
        for name, stream in streams.items():
            if name in REDUCE:
                # As FSDP2 does: zero_grad frees their memory before the optimizer has read it.
                stream.wait_stream(streams["compute"])
            with backend.stream(stream):
                sizes = [2**power for power in range(18, 8, -1)] * 2
                held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
                for memory in held:
                    memory.fill_(0xFF)
                if name in slow:
                    stall(device, 10)

    def after_forward(block, arguments, output):
        once()
        output.register_hook(once)

    for block in model.blocks:
        block.down.register_forward_hook(after_forward)
    return once


def train_disturbed(pair, slow):
    """The twin goes first, since it waits for the GPU. The first step makes FSDP2's streams."""
    pair.train(1)
    batches = [pair.batch() for _ in range(2)]
    train(pair.twin, batches)
    if pair.device == "cuda":
        torch.cuda.empty_cache()
    once = disturb(pair.model, pair.device, slow)
    pair.run.optimizer.register_step_pre_hook(once)
    train(pair.run, batches)
    pair.check()


@pytest.mark.ranks(2)
def test_stock_fsdp2_survives_the_disturbance(group, gpu):
    train_disturbed(Pair(Net(3), line(group, gpu)), ["compute"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slow", [["compute"], GATHER, REDUCE], ids=["compute", "gather", "reduce"])
def test_a_slow_stream(group, gpu, slow):
    train_disturbed(Pair(Net(3), line(group, gpu)).enable("tile"), slow)


@pytest.mark.ranks(1)
def test_a_slow_stream_on_one_rank(group, gpu):
    train_disturbed(Pair(Net(), line(group, gpu)).enable("tile"), ["compute"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slow", [["compute"], GATHER], ids=["compute", "gather"])
def test_a_slow_stream_with_explicit_prefetch(group, gpu, slow):
    pair = Pair(Net(3), line(group, gpu)).enable("tensor")
    first, second, third = pair.model.blocks
    first.set_modules_to_forward_prefetch([second, third])
    third.set_modules_to_backward_prefetch([second, first])
    train_disturbed(pair, slow)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slow", [["compute"], GATHER], ids=["compute", "gather"])
def test_a_slow_stream_with_cpu_offload(group, gpu, slow):
    pair = Pair(Net(), line(group, gpu), offload_policy=CPUOffloadPolicy()).enable("tensor")
    train_disturbed(pair, slow)


@pytest.mark.ranks(2)
def test_freed_memory_may_be_overwritten(group, device):
    train_disturbed(Pair(Net(), line(group, device)).enable("tile"), slow=[])


@pytest.mark.ranks(1, 2)
def test_an_async_unshard_follows_the_current_stream(group, gpu):
    pair = Pair(Net(1), line(group, gpu)).enable("tensor").train(1)
    batch = pair.batch()
    for shard in pair.twin.parameters():
        shard.mul_(4)
    train(pair.twin, [batch])
    stall(gpu, 50)
    for shard in pair.model.parameters():
        local(shard).mul_(4)
    handles = [module.unshard(async_op=True) for module in (pair.model, *pair.model.blocks)]
    disturb(pair.model, gpu, slow=[])()
    for handle in handles:
        handle.wait()
    train(pair.run, [batch])
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("scaling", ["block", "tensor"])
def test_the_host_never_waits(group, gpu, scaling):
    pair = Pair(Net(1), line(group, gpu)).enable(scaling, scaling).train()
    batch = pair.batch()
    train(pair.twin, [batch])
    torch.cuda.synchronize()
    stall(gpu, 400)
    stall_over = torch.cuda.Event()
    stall_over.record()
    train(pair.run, [batch])
    waited = stall_over.query()
    pair.check()
    assert not waited
