"""Groups made from one with backend "fp8". With device_id, NCCL splits its communicator."""

from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import fp8comm
from samples import E4M3, all_gather_single, assert_same, counted, temporary


def check_members(subgroup, members, device):
    """Both PyTorch's calls and fp8comm's reach just these ranks, in this order."""
    rank = dist.get_rank()
    assert (subgroup is not None) == (rank in members)
    if subgroup is None:
        return
    x = torch.full((1, 16), 7.0 * 2**rank, device=device)
    expected = torch.tensor([[7.0 * 2**member] * 16 for member in members])
    codes = torch.zeros(len(members), 16, dtype=torch.uint8, device=device).view(E4M3)
    gathered = fp8comm.all_gather(x, group=subgroup)
    # src counts within the group.
    shared = fp8comm.broadcast(x.clone(), 1, group=subgroup)
    with counted(subgroup) as added:
        all_gather_single(codes, x.to(E4M3), subgroup)
    dist.all_reduce(x, group=subgroup)
    assert_same(gathered, expected)
    assert_same(shared, expected[1:2])
    assert_same(codes, expected.to(E4M3))
    assert_same(x, expected.sum(0, keepdim=True))
    assert added["wire_bytes"] == (16 if dist.get_backend(subgroup) == "fp8" else 0)


@pytest.mark.ranks(4)
def test_new_group(group, device):
    with temporary(dist.new_group([1, 2])) as pair:
        check_members(pair, [1, 2], device)


@pytest.mark.ranks(4)
def test_options_of_another_backend_are_refused(group):
    with pytest.raises(
        TypeError, match=r"pg_options is a dict; it takes ProcessGroupNCCL\.Options"
    ):
        dist.new_group(pg_options={})


@pytest.mark.ranks(4)
def test_nccls_options_arrive(group, gpu):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    with temporary(dist.new_group(timeout=timedelta(seconds=77), pg_options=options)) as fresh:
        arrived = fresh._get_backend(torch.device(gpu)).options
        assert arrived.is_high_priority_stream
        assert arrived._timeout == timedelta(seconds=77)


@pytest.mark.ranks(4, bound=True)
def test_new_group_of_a_bound_group(group, device):
    with temporary(dist.new_group([0, 3])) as pair:
        check_members(pair, [0, 3], device)


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="the new NCCL backend counts no splits")
@pytest.mark.ranks(4, bound=True)
def test_new_group_splits_nccl(group, gpu):
    backend = group._get_backend(torch.device(gpu))
    before = backend.comm_split_count()
    with temporary(dist.new_group([0, 1])):
        splits = backend.comm_split_count() - before
    dist.barrier()
    assert splits == 1


@pytest.mark.ranks(4, bound=True)
def test_an_nccl_group_beside_a_bound_group(group, gpu):
    with temporary(dist.new_group([1, 2], backend="nccl")) as pair:
        check_members(pair, [1, 2], gpu)


def split(*ranks):
    # PyTorch 2.11 would copy the parent's options, which it cannot do with Gloo's.
    options = None if torch.cuda.is_available() else dist.ProcessGroupGloo._Options()
    return temporary(dist.split_group(split_ranks=list(ranks), pg_options=options))


@pytest.mark.skipif(
    "2.12" <= torch.__version__ < "2.15" and not torch.cuda.is_available(),
    reason="this PyTorch splits no group without a GPU",
)
@pytest.mark.ranks(4, bound=True)
def test_split_group(group, device):
    with split([1, 2, 3]) as three:
        check_members(three, [1, 2, 3], device)
        # Rank 0 is in one group fewer than rank 2, which changes the name that it picks.
        with split([0, 2], [1, 3]) as half:
            check_members(half, [[0, 2], [1, 3]][group.rank() % 2], device)


@pytest.mark.ranks(4, bound=True)
def test_device_mesh_and_dtensor(group, device):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    rank = group.rank()
    mesh = init_device_mesh(device, (2, 2))
    check_members(mesh.get_group(0), [rank % 2, rank % 2 + 2], device)
    x = DTensor.from_local(torch.full((1, 1), rank, device=device), mesh, [Shard(0), Shard(1)])
    assert x.full_tensor().tolist() == [[0, 1], [2, 3]]
    collectives = [
        fp8comm.all_gather,
        fp8comm.all_to_all,
        fp8comm.reduce_scatter,
        fp8comm.all_reduce,
    ]
    for function in (fp8comm.quantize, partial(fp8comm.broadcast, src=0), *collectives):
        with pytest.raises(TypeError, match=r"x is a DTensor; .* to_local\(\)"):
            function(x.float())
