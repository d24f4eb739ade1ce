"""What backend "fp8" asks of NCCL and of Gloo on a machine of many GPUs, which are fake."""

import contextlib
import ctypes
import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fp8comm
from fake_gpus import SIZE, Machine, devices_with_context, gpu_of, nccl_calls
from fp8comm import _C
from fp8comm._compat.links import NativeBackend, make_link
from samples import E4M3

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs PyTorch with NCCL")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("fake_gpus"))) as started:
        yield started


def without_groups(calls):
    return [call for call in calls if not call.startswith("group")]


def no_more_groups():
    return []


def subgroups():
    return [dist.new_group([1, 2]), dist.new_group([0]), dist.new_group()]


def splits():
    half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    single = dist.split_group(half, split_ranks=[[0], [1]])
    return [half, single, dist.split_group(split_ranks=[[1, 2, 3]])]


def mesh():
    return init_device_mesh("cuda", (2, 2)).get_all_groups()


def mesh_after_a_subgroup():
    return [dist.new_group([0]), *mesh()]


def bound_job(rank, backend, make_groups):
    torch.cuda.set_device(rank.gpu)
    rank.init(backend, device_id=rank.gpu)
    for count, group in enumerate([dist.group.WORLD, *make_groups()], 1):
        if isinstance(group, dist.ProcessGroup):
            dist.all_reduce(rank.tensor(count), group=group)
    dist.destroy_process_group()
    return nccl_calls(), devices_with_context()


@pytest.mark.parametrize(
    "make_groups", [no_more_groups, subgroups, splits, mesh, mesh_after_a_subgroup]
)
def test_with_a_device_id_it_makes_the_calls_that_nccl_makes(machine, make_groups):
    expected = machine.run(bound_job, "nccl", make_groups)
    for rank, (calls, devices) in enumerate(expected):
        assert without_groups(calls)[0] == f"init {rank}/{SIZE} on {gpu_of(rank).index}"
        assert any(call.startswith("split") for call in calls) == (make_groups != no_more_groups)
        assert devices == [gpu_of(rank).index]
    assert machine.run(bound_job, "fp8", make_groups) == expected


def init_with_link(rank, given):
    torch.cuda.set_device(rank.gpu)
    rank.init("nccl", device_id=rank.gpu, pg_options=given)
    members = [rank.number % 2, rank.number % 2 + 2]
    store = dist.PrefixStore(str(members), dist.distributed_c10d._get_default_store())
    link = make_link(store, rank.number // 2, members, "link", given, rank.gpu, 8, 32, 4)
    link.allreduce([rank.tensor(3)])
    return link


def link_job(rank):
    given = dist.ProcessGroupNCCL.Options()
    given.config.max_ctas = 16
    link = init_with_link(rank, given)
    options, config = link.options, link.options.config
    # nChannelsPerNetPeer, by the offset that nccl.h gives it.
    per_net_peer = ctypes.c_int.from_address(config.unsafe_get_ptr() + 72).value
    link.shutdown()
    dist.destroy_process_group()
    asked = options.is_high_priority_stream, config.min_ctas, config.max_ctas, per_net_peer
    return without_groups(nccl_calls())[1:3], asked, given.config.min_ctas


def test_a_link_connects_its_members_alone_and_keeps_to_its_groups_options(machine):
    for rank, (calls, asked, groups_least) in enumerate(machine.run(link_job)):
        gpu = gpu_of(rank).index
        assert calls == [f"init {rank // 2}/2 on {gpu}", f"all_reduce 3 on {gpu}"]
        assert asked == (True, 8, 16, 4)
        assert groups_least < 0, "the group's own options are left alone"


def following_job(rank, suspends):
    link = init_with_link(rank, dist.ProcessGroupNCCL.Options())
    owner, watched = dist.group.WORLD._get_backend(rank.gpu), mock.Mock(wraps=link)
    # The extension lists only links that it has made itself, which it cannot on these GPUs.
    with mock.patch.object(_C, "nccl_links_of", lambda of: [watched] if of is owner else []):
        if suspends:
            owner.suspend()
            owner.resume()
        else:
            dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=7))
    link.shutdown()
    dist.destroy_process_group()
    calls = [call.split(" on ")[0] for call in nccl_calls() if call.startswith(("susp", "resume"))]
    return calls, [call.args for call in watched._add_ephemeral_timeout.call_args_list]


def test_a_link_shares_an_extension_of_its_groups_timeout(machine):
    assert machine.run(following_job, False) == [([], [(timedelta(seconds=7),)])] * SIZE


@pytest.mark.skipif(not hasattr(NativeBackend, "suspend"), reason="this PyTorch cannot suspend")
def test_a_link_is_suspended_with_its_group(machine):
    calls = ["suspend 2", "suspend 4", "resume 2", "resume 4"]
    assert machine.run(following_job, True) == [(calls, [])] * SIZE


def unbound_job(rank, backend, has_local_rank):
    if has_local_rank:
        os.environ["LOCAL_RANK"] = str(rank.gpu.index)
    torch.cuda.set_device(rank.gpu)
    rank.init(backend)
    dist.all_reduce(rank.tensor(5))
    dist.destroy_process_group()
    return nccl_calls(), devices_with_context()


@pytest.mark.parametrize("has_local_rank", [True, False])
def test_without_a_device_id_it_follows_the_tensors(machine, has_local_rank):
    expected = machine.run(unbound_job, "nccl", True)
    assert [devices for _, devices in expected] == [[gpu_of(rank).index] for rank in range(SIZE)]
    assert machine.run(unbound_job, "fp8", has_local_rank) == expected


def unbound_groups(rank):
    torch.cuda.set_device(rank.gpu)
    rank.init("fp8")
    groups = mesh()
    if torch.__version__ >= "2.15":
        groups.append(dist.split_group(split_ranks=[[0, 3], [1, 2]]))
    before = nccl_calls()
    for group in groups:
        dist.all_reduce(rank.tensor(1), group=group)
    return before, [group.rank() for group in groups], nccl_calls()


def test_without_a_device_id_each_group_connects_at_its_first_call(machine):
    for rank, (before, places, calls) in enumerate(machine.run(unbound_groups)):
        steps = [step for place in places for step in (f"init {place}/2", "all_reduce 1")]
        assert before == []
        assert without_groups(calls) == [f"{step} on {gpu_of(rank).index}" for step in steps]


def first_send(rank):
    torch.cuda.set_device(rank.gpu)
    rank.init("fp8")
    if rank.number == 1:
        dist.send(rank.tensor(3), 2)
    elif rank.number == 2:
        dist.recv(rank.tensor(3), 1)
    dist.barrier()
    return without_groups(nccl_calls())


def test_a_first_send_needs_only_its_two_ranks(machine):
    assert machine.run(first_send) == [
        [],
        ["init 0/2 on 6", "send 3 on 6"],
        ["init 1/2 on 5", "recv 3 on 5"],
        [],
    ]


def first_barrier(rank):
    rank.init("fp8")
    dist.barrier(device_ids=[rank.gpu.index])
    return without_groups(nccl_calls())[0]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs the new NCCL backend")
def test_a_barrier_may_choose_the_device(machine):
    expected = [f"init {rank}/{SIZE} on {gpu_of(rank).index}" for rank in range(SIZE)]
    assert machine.run(first_barrier) == expected


def cpu_job(rank):
    rank.init("fp8")
    x = torch.full((4,), 1.0 + rank.number)
    for group in init_device_mesh("cpu", (2, 2)).get_all_groups():
        dist.all_reduce(x, group=group)
    gathered = fp8comm.all_gather(x)
    dist.barrier()
    dist.destroy_process_group()
    return gathered.tolist(), nccl_calls(), devices_with_context()


def test_a_job_on_the_cpu_leaves_the_gpus_alone(machine):
    assert machine.run(cpu_job) == [([10] * 16, [], [])] * SIZE


def connections():
    """This process's established TCP sockets."""
    own = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/self/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return sum(row[3] == "01" and f"socket:[{row[9]}]" in own for row in rows)


def gloo_in_stages(rank):
    torch.cuda.set_device(rank.gpu)
    rank.init("fp8", device_id=rank.gpu)
    for group in [dist.group.WORLD, *mesh()]:
        dist.all_reduce(rank.tensor(1), group=group)
    counts = [connections()]
    # Or a faster rank could connect to this one before it has counted.
    rank.barrier("first")
    x = torch.full((2,), float(rank.number)).to(E4M3)
    if rank.number == 3:
        dist.send(x, 0)
    elif rank.number == 0:
        dist.recv(x, 3)
    counts.append(connections())
    rank.barrier("second")
    total = x.float()
    dist.all_reduce(total)
    counts.append(connections())
    dist.all_reduce(torch.zeros(1))
    return counts, total.tolist()


def test_gloo_connects_at_first_use(machine):
    pair, other = ([0, 1, 4], [9, 9]), ([0, 0, 3], [9, 9])
    assert machine.run(gloo_in_stages) == [pair, other, other, pair]


def brief_all_reduce(group):
    group.set_timeout(timedelta(seconds=0.5))
    dist.all_reduce(torch.ones(1), group=group)


def brief_barrier(group):
    group.monitored_barrier(timedelta(seconds=0.5))


def without_the_others(rank, call):
    rank.init("fp8")
    group = dist.new_group()
    seconds = []
    if rank.number == 0:
        for _ in range(2):
            start = time.monotonic()
            with pytest.raises(dist.DistBackendError, match="rank 0 of 4 could not connect Gloo"):
                call(group)
            seconds.append(time.monotonic() - start)
    dist.barrier()
    return seconds


@pytest.mark.parametrize("call", [brief_all_reduce, brief_barrier])
def test_a_rank_that_misses_gloos_first_use_is_a_timeout(machine, call):
    first, later = machine.run(without_the_others, call)[0]
    assert 0.5 <= first < 10
    assert later < 0.5


def gather_uneven_list(rank, lengths):
    torch.cuda.set_device(rank.gpu)
    rank.init("fp8", device_id=rank.gpu)
    parts = list(rank.tensor(sum(lengths)).split(lengths))
    dist.all_gather(parts, parts[rank.number])
    return [call.partition(" on ")[0] for call in nccl_calls()[1:]]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs the new NCCL backend")
@pytest.mark.parametrize("lengths", [[16, 32, 0, 48], [0, 16, 16, 0], [16, 0, 0, 0]], ids=str)
def test_the_new_backend_fuses_an_uneven_list_in_place(machine, lengths):
    """The library's own uneven gathers rely on this."""
    broadcasts = [f"broadcast {length} from {root}" for root, length in enumerate(lengths)]
    expected = ["group start", *broadcasts, "group end"]
    assert machine.run(gather_uneven_list, lengths) == [expected] * SIZE
