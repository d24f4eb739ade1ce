"""Timeouts, abort and the flight recorder of backend "fp8"."""

import functools
import pickle
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import fp8comm
from samples import E4M3, counted, temporary


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [torch.float32, E4M3], ids=str)
def test_a_missing_rank_is_a_timeout(group, dtype):
    with temporary(dist.new_group([0, 1])) as pair:
        if pair is not None:
            dist.barrier(pair)
        if group.rank() == 0:
            pair.set_timeout(timedelta(seconds=0.1))
            with pytest.raises(RuntimeError, match="Timed out waiting 100ms") as caught:
                dist.all_reduce(torch.ones(64).to(dtype), group=pair)
        dist.barrier(group)
    if group.rank() == 0 and dtype == E4M3:
        assert isinstance(caught.value, dist.DistBackendError)
        assert "all_reduce #1" in str(caught.value)


@pytest.mark.ranks(4)
def test_abort_leaves_other_groups_working(group, device):
    x = torch.ones(64, device=device).to(E4M3)
    pair = dist.new_group([0, 1])
    with counted(None) as added:
        if group.rank() < 2:
            dist.all_reduce(x, group=pair, async_op=True).wait()
            assert x.float().tolist() == [2] * 64
            dist.barrier(pair)
            pair.abort()
            dist.destroy_process_group(pair)
        del pair
    dist.all_reduce(x, group=group)
    assert x.float().tolist() == [6] * 64
    assert added["collectives"] == (2 if group.rank() < 2 else 0)


@pytest.mark.ranks(4)
def test_it_serves_one_device_of_a_group(group, device):
    backend = "cpu:fp8" if device == "cpu" else "cuda:fp8,cpu:gloo"
    x = torch.full((256,), 7.0, device=device)
    with temporary(dist.new_group(backend=backend)) as mixed, counted(mixed) as added:
        with fp8comm.compress(group=mixed, min_bytes=0):
            dist.all_reduce(x, group=mixed)
        assert x.tolist() == [28] * 256
    assert 0 < added["wire_bytes"] < added["original_bytes"]


@pytest.mark.ranks(2)
def test_the_flight_recorder_has_both_kinds_of_call(group, device):
    dump = c10d._dump_fr_trace if device == "cpu" else c10d._dump_nccl_trace
    # Newer versions record at the group, under its backend's name, and no longer inside its sides.
    at_the_group = torch.__version__ >= ("2.15" if device == "cpu" else "2.16")
    if at_the_group:
        dump = functools.partial(c10d._dump_fr_trace, backend="fp8")

    def recorded():
        entries = pickle.loads(dump(includeStackTraces=False)).get("entries", [])
        return [entry for entry in entries if entry["process_group"][0] == group.group_name]

    last = max((entry["record_id"] for entry in recorded()), default=-1)
    dist.all_reduce(torch.ones(123, device=device), group=group)
    dist.all_reduce(torch.ones(512, device=device).to(E4M3), group=group)
    entries = [entry for entry in recorded() if entry["record_id"] > last]
    side = "fp8" if at_the_group else "gloo" if device == "cpu" else "nccl"
    steps = [("all_to_all", "Byte"), ("gather", "Byte")]
    expected = [("all_reduce", "Float")]
    expected += [("all_reduce", "Float8_e4m3fn")] if at_the_group else steps
    assert entries[0]["input_sizes"] == [[123]]
    for entry, (name, dtype) in zip(entries, expected, strict=True):
        assert re.match(f"{side}:.*{name}", entry["profiling_name"]), entry["profiling_name"]
        assert entry["input_dtypes"] == [dtype]
