"""FP8COMM_TRANSPORT=peer gives the bits of the group's own backend."""

import multiprocessing
import os
import re
import signal
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import _C
from fsdp_models import Net, line
from fsdp_pair import Pair
from lost_rank import PRELOADED
from pool import LOOPBACK, PATIENCE
from samples import SCALINGS, afresh, assert_same, temporary

PEER = {"FP8COMM_TRANSPORT": "peer"}


def by_peers():
    return _C.process_stats().peer_collectives


def normal(group, device):
    generator = torch.Generator().manual_seed(group.rank())
    return torch.randn(24, 300, generator=generator).to(device, torch.bfloat16)


@pytest.mark.ranks(2, 4)
def test_the_functions(group, device):
    x = normal(group, device)

    def call_each():
        results = []
        for scaling in SCALINGS:
            gathered, work = fp8comm.all_gather(x, scaling, group=group, async_op=True)
            results += [
                gathered,
                fp8comm.reduce_scatter(x, scaling, group=group),
                fp8comm.all_reduce(x.clone(), scaling, group=group),
                fp8comm.broadcast(x.clone(), 1, scaling, group=group),
            ]
            work.wait()
        return results

    expected = call_each()
    with afresh(group, **PEER):
        before = by_peers()
        actual = call_each()
        assert by_peers() - before == fp8comm._groups.communicator(group).stats().collectives
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["block", "tensor"])
@pytest.mark.parametrize("in_current_stream", [False, True])
def test_fsdp(group, device, scaling, in_current_stream):
    with afresh(group, **PEER):
        before = by_peers()
        pair = Pair(Net(), line(group, device)).enable(scaling, scaling)
        pair.model._set_unshard_async_op(in_current_stream)
        assert pair.train().check()["collectives"] == by_peers() - before


@pytest.mark.ranks(4)
def test_compress(group, device):
    x = normal(group, device)
    expected = fp8comm.all_reduce(x.clone(), group=group)
    with mock.patch.dict(os.environ, PEER), temporary(dist.new_group()) as new:
        before = by_peers()
        with fp8comm.compress(min_bytes=0):
            dist.all_reduce(x, group=new, async_op=True).wait()
        assert by_peers() - before == 2
        assert_same(x, expected)


@pytest.mark.ranks(4)
def test_the_backend_the_functions_and_fsdp_share_one_groups_buffers(group):
    def segments():
        return set(re.findall(r"fp8comm-[0-9a-f]{16}", Path("/proc/self/maps").read_text()))

    x, before = normal(group, "cpu"), segments()
    with mock.patch.dict(os.environ, PEER), temporary(dist.new_group()) as new:
        with fp8comm.compress(min_bytes=0):
            dist.all_reduce(compressed := x.clone(), group=new)
        of_the_backend = segments() - before
        direct = fp8comm.all_reduce(x.clone(), group=new)
        Pair(Net(), line(new, "cpu")).enable("block", "block").train().check()
        of_all = segments() - before
    assert_same(direct, compressed)
    assert of_all == of_the_backend != set()


@pytest.mark.ranks(2)
def test_a_missing_rank_meets_the_groups_present_timeout(group, device):
    x = normal(group, device)

    def gather_twice():
        assert fp8comm.all_gather(x, group=group).isnan().all()
        fp8comm.all_gather(x, group=group)

    with afresh(group, **PEER):
        fp8comm.all_gather(x, group=group).cpu()
        if group.rank() == 0:
            group.set_timeout(timedelta(seconds=1))
            try:
                with pytest.raises(dist.DistBackendError, match=r"#2 timed out after 1\d\d\d ms"):
                    gather_twice()
            finally:
                group.set_timeout(timedelta(seconds=2 * PATIENCE))
        dist.barrier(group)


def stall_in_the_first_call(rank, store_path):
    os.environ.update(LOOPBACK | PEER, CUDA_VISIBLE_DEVICES="")
    dist.init_process_group("fp8", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    if rank == 0:
        fp8comm.all_gather(torch.ones(256))
    time.sleep(PATIENCE)


def test_a_job_that_is_ended_in_its_first_call_leaves_no_file(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ranks = [
        context.Process(target=stall_in_the_first_call, args=(rank, str(tmp_path / "store")))
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    try:
        maps, deadline = Path(f"/proc/{ranks[0].pid}/maps"), time.monotonic() + PATIENCE
        while not (segment := re.search(r"fp8comm-[0-9a-f]{16}", maps.read_text())):
            assert time.monotonic() < deadline, "rank 0 never made its shared memory"
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.terminate()
            rank.join()
    assert ranks[0].exitcode == -signal.SIGTERM
    assert not Path("/dev/shm", segment[0]).exists()
