"""What a collective queues, and on which stream. A first call connects, so each test warms up."""

import gc
import json
import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8comm
from samples import assert_same, counted, deterministic, pattern, shard, stall

ONE_AND_MANY = pytest.mark.parametrize("shape", [(64, 64), (256, 64, 64)], ids=["1", "256"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaled", [False, True], ids=["wide", "scaled"])
def test_the_input_may_be_dropped(group, device, scaled):
    whole = pattern(512, 1024)
    values = shard(whole, group, device)
    outcomes = []
    for _ in range(2):
        x = torch.zeros_like(values)
        stall(device, 50)
        x.copy_(values)
        if scaled:
            x = fp8comm.quantize(x)
        tensors = [x.data, x.scale] if scaled else [x]
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        result, work = fp8comm.all_gather(x, group=group, async_op=True)
        del x, tensors
        nans = [torch.full((n // 4,), math.nan, device=device) for n in [*sizes.values()] * 4]
        reused = any(tensor.data_ptr() in sizes for tensor in nans)
        outcomes.append((reused and not work.is_completed(), work.wait(), result.cpu()))
    for reused_early, waited, result in outcomes:
        assert not reused_early
        assert waited is True
        assert_same(result, whole)


@pytest.mark.ranks(2)
def test_calls_in_flight_together(group, device):
    x = shard(pattern(8, 256), group, device)
    stall(device, 20)
    first, first_work = fp8comm.all_gather(x, group=group, async_op=True)
    fp8comm.all_gather(x * 8, group=group, async_op=True)
    between = fp8comm.all_gather(x * 2, "tensor", group=group)
    last, last_work = fp8comm.all_gather(x * 4, keep_fp8=True, group=group, async_op=True)
    last_work.wait()
    first_work.wait()
    for result, factor in ((first, 1), (between, 2), (last.dequantize(), 4)):
        assert_same(result, pattern(8, 256) * factor)
    assert first_work.is_completed()
    assert last_work.is_completed()


@pytest.mark.ranks(2)
def test_async_leaves_the_current_stream_free(group, gpu):
    x = shard(pattern(8, 256), group, gpu)
    fp8comm.all_gather(x, group=group, async_op=True)
    torch.cuda.synchronize()

    # Rank 1 joins only after rank 0's stream has drained. The barriers are Gloo's.
    if group.rank() == 1:
        dist.barrier(group)
    result, work = fp8comm.all_gather(x, group=group, async_op=True)
    if group.rank() == 0:
        torch.cuda.current_stream().synchronize()
        finished_alone = work.is_completed()
        dist.barrier(group)
        assert not finished_alone
    work.wait()
    assert_same(result, pattern(8, 256))


@pytest.mark.ranks(2)
def test_calls_follow_the_current_stream(group, gpu):
    values = shard(pattern(8, 256), group, gpu)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        x = torch.zeros_like(values)
        stall(gpu, 50)
        x.copy_(values)
        local = fp8comm.quantize(x).dequantize()
        gathered = fp8comm.all_gather(x, group=group)
        assert_same(local, values)
        assert_same(gathered, pattern(8, 256))


@pytest.mark.ranks(2)
def test_every_collective_in_flight_together(group, device):
    """The in-place ones are transposed, so their work must cover a copy back as well."""
    whole, rank = pattern(8, 256), group.rank()
    values = whole.to(device)
    x, shared, total = (values.new_zeros(256, 8).t() for _ in range(3))
    stall(device, 50)
    x.copy_(values)
    total.copy_(values)
    if rank == 1:
        shared.copy_(values)
    calls = [
        fp8comm.all_to_all(x, group=group, async_op=True),
        fp8comm.reduce_scatter(x, group=group, async_op=True),
        fp8comm.broadcast(shared, 1, group=group, async_op=True),
        fp8comm.all_reduce(total, group=group, async_op=True),
    ]
    del x
    nans = [torch.full_like(values, math.nan) for _ in range(4)]
    mine = whole.chunk(2)[rank]
    results = []
    for result, work in calls:
        work.wait()
        results.append(result.cpu())
    del nans
    for result, expected in zip(
        results, [mine.repeat(2, 1), mine * 2, whole, whole * 2], strict=True
    ):
        assert_same(result, expected)
    assert calls[2][0] is shared
    assert calls[3][0] is total
    assert all(work.is_completed() for _, work in calls)


def gpu_activity(call):
    """The names of the kernels, copies and fills that `call` puts on the GPU."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    return [
        [event["name"] for event in events if event.get("cat") == category]
        for category in ("kernel", "gpu_memcpy", "gpu_memset")
    ]


@pytest.mark.ranks(2)
@ONE_AND_MANY
@pytest.mark.parametrize(("scaling", "extra"), [("block", 0), ("tensor", 1)])
def test_two_launches_and_one_collective(group, gpu, shape, scaling, extra):
    """Scales that span ranks cost one more of each, and a fill."""
    x = shard(pattern(*shape), group, gpu, dim=-2)

    def gather():
        fp8comm.all_gather(x, scaling, dim=-2, group=group)

    gather()
    with counted(group) as added, deterministic(False):
        kernels, copies, fills = gpu_activity(gather)
    collectives = sum(name.startswith("nccl") for name in kernels)
    assert collectives == added["collectives"] == 1 + extra, kernels
    assert len(kernels) - collectives == 2 + extra, kernels
    assert (len(copies), len(fills)) == (0, extra), copies + fills


@pytest.mark.ranks(2)
@ONE_AND_MANY
def test_the_host_never_waits(group, gpu, shape):
    whole = pattern(*shape)
    even, uneven = shard(whole, group, gpu, dim=-2), shard(whole, group, gpu, [60, 4], dim=-2)

    def gather_every_way():
        result, work = fp8comm.all_gather(even, dim=-2, group=group, async_op=True)
        work.wait()
        return [
            result,
            fp8comm.all_gather(even, dim=-2, group=group),
            fp8comm.all_gather(uneven, "tensor", dim=-2, sizes=[60, 4], group=group),
        ]

    gather_every_way()
    torch.cuda.synchronize()
    stall(gpu, 250)
    stall_over = torch.cuda.Event()
    stall_over.record()
    results = gather_every_way()
    assert not stall_over.query()
    for result in results:
        assert_same(result, whole)


@pytest.mark.ranks(2)
def test_the_host_never_waits_for_the_other_collectives(group, gpu):
    whole = pattern(8, 256)
    x = whole.to(gpu)

    def call_each():
        total, work = fp8comm.all_reduce(x.t().contiguous().t(), group=group, async_op=True)
        work.wait()
        return [
            total,
            fp8comm.broadcast(x.clone(), 0, group=group),
            fp8comm.all_to_all(x, group=group),
            fp8comm.reduce_scatter(x, group=group),
        ]

    call_each()
    torch.cuda.synchronize()
    stall(gpu, 250)
    stall_over = torch.cuda.Event()
    stall_over.record()
    results = call_each()
    assert not stall_over.query()
    mine = whole.chunk(2)[group.rank()]
    for result, expected in zip(
        results, [whole * 2, whole, mine.repeat(2, 1), mine * 2], strict=True
    ):
        assert_same(result, expected)


@pytest.mark.ranks(2)
@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_allocator_backend() != "native",
    reason="only the native allocator counts requested bytes",
)
def test_workspace_is_pytorchs_and_goes_back(group, gpu):
    x = shard(pattern(256, 1024), group, gpu)
    # Settles the frees that earlier tests put off.
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    fp8comm.all_gather(x, group=group)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    result = fp8comm.all_gather(x, group=group)
    after = torch.cuda.memory_stats()
    kept = after["requested_bytes.all.current"] - before["requested_bytes.all.current"]
    workspace = after["requested_bytes.all.peak"] - after["requested_bytes.all.current"]
    assert kept == result.nbytes
    assert result.numel() < workspace < 1.1 * result.numel()
    assert after["num_device_alloc"] == before["num_device_alloc"]
