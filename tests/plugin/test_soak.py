"""Memory, descriptors and threads stay flat. `make soak` runs these at full length."""

import ctypes
import gc
import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8comm
from lost_rank import ddp_backward, fsdp_backward
from pool import PATIENCE, SOAK_PERCENT
from samples import E4M3, SCALINGS, pattern, temporary

CALLS, CYCLES = 1000 * SOAK_PERCENT, max(6, 2 * SOAK_PERCENT)
# One block of 64 bytes lost at each call exceeds this in the long run.
SLACK_BYTES = 4 << 20

pytestmark = pytest.mark.timeout(PATIENCE + 120)


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        "GPU bytes": torch.cuda.memory_allocated(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:fp8comm"),
    }


def assert_flat(before, after):
    slack = {"resident bytes": SLACK_BYTES}
    grown = [key for key in before if after[key] > before[key] + slack.get(key, 0)]
    assert not grown, f"{grown} grew from {before} to {after}"


def mixed_calls(group, device):
    """Each step of the iterator makes one."""
    x = pattern(8, 256).to(device)
    for scaling, root in zip(itertools.cycle(SCALINGS), itertools.cycle(range(group.size()))):
        yield fp8comm.all_gather(x, scaling, group=group)
        yield fp8comm.all_gather(x, scaling, keep_fp8=True, group=group, async_op=True)[1].wait()
        yield fp8comm.reduce_scatter(x, scaling, group=group)
        yield fp8comm.all_reduce(x.clone().t(), scaling, group=group)
        yield fp8comm.broadcast(x.clone(), root, scaling, group=group)
        yield fp8comm.all_to_all(x.clone().requires_grad_(), scaling, group=group).sum().backward()
        yield dist.all_reduce(x.to(E4M3), group=group, async_op=True).get_future().wait()
        with fp8comm.compress(scaling, collectives=["all_reduce", "all_to_all"], min_bytes=0):
            dist.all_reduce(x.clone(), group=group)
            dist.all_to_all_single(torch.empty_like(x), x, group=group, async_op=True).wait()
        yield from (None, None)
        with pytest.raises(ValueError, match="sizes"):
            fp8comm.reduce_scatter(x, sizes=[1] * group.size(), group=group)
        yield None


def make(count, calls):
    for _ in itertools.islice(calls, count):
        pass


@pytest.mark.ranks(2)
def test_mixed_calls(group):
    calls = mixed_calls(group, "cpu")
    # Enough to fill PyTorch's flight recorder, which keeps the last 2,000 calls.
    make(2000, calls)
    before = usage()
    make(CALLS, calls)
    assert_flat(before, usage())


@pytest.mark.ranks(4)
def test_groups_come_and_go(group):
    def cycle(settings):
        with mock.patch.dict(os.environ, settings), temporary(dist.new_group([0, 1])) as pair:
            if pair is not None:
                make(10, mixed_calls(pair, "cpu"))
                fsdp_backward(pair, "cpu")()
                ddp_backward(pair, "cpu")()

    def cycles(count):
        for _, settings in zip(range(count), itertools.cycle([{}, {"FP8COMM_TRANSPORT": "peer"}])):
            cycle(settings)
        return usage()

    before = cycles(CYCLES // 2 + 1)
    assert_flat(before, cycles(CYCLES))
