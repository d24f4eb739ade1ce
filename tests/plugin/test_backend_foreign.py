"""What fp8comm asks of a group that PyTorch made, and of its store."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.utils._python_dispatch import TorchDispatchMode

import fp8comm
from fp8comm import _C
from samples import afresh, assert_same, pattern, temporary


def group_around(backend, store):
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def gloo_of(group):
    return group._get_backend(torch.device("cpu"))


@pytest.mark.ranks(2, backends=["gloo"])
def test_ranks_need_not_share_the_groups_store(group):
    gloo = gloo_of(group)
    timeout = gloo.options._timeout
    group.set_timeout(timedelta(seconds=20))
    try:
        gathered = fp8comm.all_gather(torch.ones(4), group=group_around(gloo, dist.HashStore()))
    finally:
        group.set_timeout(timeout)
    assert gathered.tolist() == [1] * 8


@pytest.mark.ranks(4, bound=True)
def test_a_split_of_nccl_among_ranks_that_are_in_unlike_numbers_of_groups(group, gpu):
    """Up to 2.13, PyTorch then gives the split another prefix in the store on each rank."""
    with temporary(dist.new_group(backend="nccl")) as parent, temporary(dist.new_group([0])):
        split = dist.split_group(parent, [[0, 1], [2, 3]], timeout=timedelta(seconds=60))
        with temporary(split) as pair:
            gathered = fp8comm.all_gather(torch.ones(4, device=gpu), group=pair).tolist()
    assert gathered == [1] * 8


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen.append(function)
        return function(*arguments, **keywords or {})


@pytest.mark.ranks(2, backends=["gloo"])
def test_a_dispatch_mode_sees_nothing_of_the_first_meeting(group):
    """Selective checkpointing demands the same operators of a first call and of its repeat."""
    with afresh(group), Calls() as calls:
        fp8comm._groups.communicator(group)
    assert calls.seen == []


class CountingStore(dist.Store):
    def __init__(self):
        super().__init__()
        self._store, self.reads = dist.HashStore(), []

    def set(self, key, value):
        self._store.set(key, value)

    def get(self, key):
        self.reads.append(key)
        return self._store.get(key)

    def wait(self, keys, *timeout):
        self._store.wait(keys, *timeout)


def test_reads_of_the_store_grow_with_the_ranks_and_not_their_square(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, size, timeout = CountingStore(), 8, timedelta(seconds=60)

    def join(rank):
        return _C.make_backend(store, rank, size, [], "group", timeout, None)

    with ThreadPoolExecutor(size) as threads:
        assert [backend.rank() for backend in threads.map(join, range(size))] == list(range(size))
    assert size <= sum(key.startswith("fp8comm/") for key in store.reads) < 2 * size


class LikeNewNccl(Backend):
    """Gloo under the new NCCL backend's name, with its uneven gather of a list."""

    def __init__(self, gloo):
        super().__init__(gloo.rank(), gloo.size())
        self._gloo, self.calls = gloo, Counter()

    def getBackendName(self):
        return "nccl2"

    def all_gather_single(self, output, tensor, options):
        return self._gloo.all_gather_single(output, tensor, options)

    def broadcast(self, tensors, options):
        self.calls["broadcast"] += 1
        return self._gloo.broadcast(tensors, options)

    def allgather(self, outputs, inputs, options):
        self.calls["allgather"] += 1
        (parts,) = outputs
        assert parts[0].data_ptr() != parts[1].data_ptr(), "it would take them for one tensor"
        assert parts[self.rank()].data_ptr() == inputs[0].data_ptr()
        works = [self._gloo.broadcast(part, root) for root, part in enumerate(parts) if len(part)]
        for work in works[:-1]:
            work.wait()
        return works[-1]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs backends written in Python")
@pytest.mark.ranks(4, backends=["gloo"])
@pytest.mark.parametrize(
    ("sizes", "calls"),
    [([9, 1, 0, 2], {"allgather": 1}), ([0, 0, 9, 1], {"broadcast": 2})],
    ids=["fused", "two empty parts first"],
)
def test_an_uneven_gather_on_the_new_nccl_backend(group, sizes, calls):
    backend = LikeNewNccl(gloo_of(group))
    whole = pattern(sum(sizes), 256).to(torch.float8_e4m3fn)
    shard = whole.split(sizes)[group.rank()]
    gathered = fp8comm.all_gather(shard, sizes=sizes, group=group_around(backend, dist.HashStore()))
    assert_same(gathered, whole)
    assert backend.calls == calls
