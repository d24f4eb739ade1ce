"""torch.distributed's own calls, on backend "fp8"."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _coalescing_manager
from torch.distributed import _functional_collectives as functional

from samples import (
    BYTE_FLOATS,
    E4M3,
    E5M2,
    all_gather_single,
    assert_same,
    counted,
    every_byte,
    reduce_scatter_single,
)


def tens(group, device):
    """Rank r holds 10r, 10r + 1 and 10r + 2."""
    return torch.arange(3.0, device=device) + 10 * group.rank()


TENS = [[0, 1, 2], [10, 11, 12], [20, 21, 22]]
SUM = [30, 33, 36]


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", BYTE_FLOATS, ids=str)
def test_fp8_is_gathered_as_bytes(group, device, dtype):
    x = every_byte(group.rank()).to(device).view(dtype)
    outputs = torch.zeros(3, 3 * 256, dtype=torch.uint8, device=device)
    single, listed, pending = outputs.view(dtype)
    with counted(group) as added:
        all_gather_single(single, x, group)
        dist.all_gather(list(listed.chunk(3)), x, group)
        all_gather_single(pending, x, group, async_op=True).wait()
    assert_same(outputs, torch.cat([every_byte(rank) for rank in range(3)]).repeat(3, 1))
    assert added["collectives"] == 3
    assert added["wire_bytes"] == added["original_bytes"] == 3 * 256


@pytest.mark.ranks(2)
def test_the_future_of_an_fp8_gather_holds_fp8(group, device):
    ones = torch.ones(4, device=device).to(E4M3)
    work = all_gather_single(ones.new_empty(8), ones, group, async_op=True)
    assert work.get_future().wait()[0].float().tolist() == [1] * 8
    work.wait()


@pytest.mark.ranks(2)
def test_fp8_is_gathered_in_place(group, device):
    whole = torch.zeros(512, dtype=torch.uint8, device=device)
    mine = whole.chunk(2)[group.rank()].copy_(every_byte(group.rank()))
    all_gather_single(whole.view(E4M3), mine.view(E4M3), group)
    assert_same(whole, torch.cat([every_byte(0), every_byte(1)]))


@pytest.mark.ranks(2)
def test_256_fp8_tensors_in_one_coalesced_gather(group, device):
    both = torch.stack([every_byte(i) for i in range(512)]).view(256, 2, 256)
    inputs = both[:, group.rank()].to(device).view(E4M3)
    outputs = torch.zeros(256, 512, dtype=torch.uint8, device=device)
    with counted(group) as added, _coalescing_manager(group):
        for output, x in zip(outputs.view(E4M3), inputs, strict=True):
            all_gather_single(output, x, group)
    assert_same(outputs, both.view(256, 512))
    assert (added["collectives"], added["wire_bytes"]) == (1, 256 * 256)


@pytest.mark.ranks(2)
def test_two_formats_are_refused(group, device):
    bytes_ = torch.zeros(32, dtype=torch.uint8, device=device)
    with pytest.raises(TypeError, match=r"output is Float8_e5m2; it must be Float8_e4m3fn"):
        all_gather_single(bytes_.view(E5M2), bytes_[:16].view(E4M3), group)


@pytest.mark.ranks(3)
def test_wide_gathers_are_exact_and_uncounted(group, device):
    x = tens(group, device) + 2.0**-10
    single, listed = torch.zeros(9, device=device), torch.zeros(3, 3, device=device)
    with counted(group) as added:
        all_gather_single(single, x, group)
        dist.all_gather(list(listed), x, group)
    assert (single.view(3, 3) - 2.0**-10).tolist() == (listed - 2.0**-10).tolist() == TENS
    assert added["collectives"] == 0


@pytest.mark.ranks(3)
def test_reductions(group, device):
    total, largest, rooted, pending = (tens(group, device) for _ in range(4))
    single, listed = torch.zeros(2, 1, device=device)
    dist.all_reduce(total, group=group)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    dist.reduce(rooted, 1, group=group)
    reduce_scatter_single(single, tens(group, device), group=group)
    dist.reduce_scatter(listed, list(tens(group, device).chunk(3)), group=group)
    (promised,) = dist.all_reduce(pending, group=group, async_op=True).get_future().wait()
    assert total.tolist() == promised.tolist() == SUM
    assert largest.tolist() == TENS[2]
    assert group.rank() != 1 or rooted.tolist() == SUM
    assert single.item() == listed.item() == SUM[group.rank()]


@pytest.mark.ranks(3)
def test_rooted_moves(group, device):
    rank = group.rank()
    shared, scattered = tens(group, device), torch.zeros(1, device=device)
    gathered = torch.zeros(3, 3, device=device)
    dist.broadcast(shared, 2, group)
    dist.gather(tens(group, device), list(gathered) if rank == 0 else None, 0, group)
    dist.scatter(scattered, list(tens(group, device).chunk(3)) if rank == 1 else None, 1, group)
    assert shared.tolist() == TENS[2]
    assert rank != 0 or gathered.tolist() == TENS
    assert scattered.item() == 10 + rank


@pytest.mark.ranks(3)
def test_all_to_all(group, device):
    rank, x = group.rank(), tens(group, device)
    single = torch.zeros(3, device=device)
    # Everyone sends two elements to rank 0, one to rank 1 and none to rank 2.
    uneven = torch.zeros(3 * (2 - rank), device=device)
    dist.all_to_all_single(single, x, group=group)
    dist.all_to_all_single(uneven, x, [2 - rank] * 3, [2, 1, 0], group)
    assert single.tolist() == [rank, 10 + rank, 20 + rank]
    assert uneven.tolist() == [[0, 1, 10, 11, 20, 21], [2, 12, 22], []][rank]


@pytest.mark.ranks(3)
def test_all_to_all_of_lists(group, device):
    rank, received = group.rank(), torch.zeros(3, device=device)
    dist.all_to_all(list(received.chunk(3)), list(tens(group, device).chunk(3)), group)
    assert received.tolist() == [rank, 10 + rank, 20 + rank]


@pytest.mark.ranks(2)
def test_send_and_recv(group, device):
    x = tens(group, device)
    if group.rank() == 0:
        dist.send(x, 1, group)
    else:
        dist.recv(x, 0, group)
    assert x.tolist() == TENS[0]


@pytest.mark.ranks(3)
def test_batched_point_to_point(group, device):
    x, after, before = tens(group, device), (group.rank() + 1) % 3, (group.rank() - 1) % 3
    batched, coalesced = torch.zeros(2, 3, device=device)
    ring = [dist.P2POp(dist.isend, x, after, group), dist.P2POp(dist.irecv, batched, before, group)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    with _coalescing_manager(group, x.device, async_ops=True) as manager:
        dist.isend(x, before, group)
        dist.irecv(coalesced, after, group)
    manager.wait()
    assert lists([batched, coalesced]) == [TENS[before], TENS[after]]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("names_device", [False, True])
def test_coalesced_collectives(group, device, names_device):
    inputs = [tens(group, device), -tens(group, device)]
    gathered, scattered = torch.zeros(2, 9, device=device), torch.zeros(2, 1, device=device)
    for call, outputs in ((all_gather_single, gathered), (reduce_scatter_single, scattered)):
        with _coalescing_manager(group, inputs[0].device if names_device else None):
            for output, x in zip(outputs, inputs, strict=True):
                call(output, x, group=group)
    with _coalescing_manager(group, inputs[0].device if names_device else None):
        for x in inputs:
            dist.all_reduce(x, group=group)
    assert gathered[0].view(3, 3).tolist() == (-gathered[1]).view(3, 3).tolist() == TENS
    assert scattered[0].item() == -scattered[1].item() == SUM[group.rank()]
    assert lists([inputs[0], -inputs[1]]) == [SUM, SUM]


@pytest.mark.ranks(3)
def test_functional_collectives(group, device):
    x = tens(group, device)
    total = functional.all_reduce(x, "sum", group).wait()
    codes = torch.ops._c10d_functional.all_gather_into_tensor(x.to(E4M3), 3, group.group_name)
    codes = functional.wait_tensor(codes)
    assert total.tolist() == SUM
    assert_same(codes, torch.tensor(TENS).flatten().to(E4M3))


@pytest.mark.ranks(3)
def test_objects_and_barrier(group):
    objects = [None] * 3
    dist.all_gather_object(objects, {"rank": group.rank()}, group)
    store = group.get_group_store()
    store.add("arrived", 1)
    dist.barrier(group)
    assert store.add("arrived", 0) == 3
    assert objects == [{"rank": rank} for rank in range(3)]
    assert dist.get_backend(group) == "fp8"
