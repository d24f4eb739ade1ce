"""One-byte dtypes in torch.distributed's own calls, on backend "fp8"."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _coalescing_manager
from torch.distributed import _functional_collectives as functional

import fp8comm
from reference import plain_reduction
from samples import (
    BYTE_FLOATS,
    E4M3,
    E5M2,
    REDUCIBLE,
    all_gather_single,
    assert_same,
    counted,
    every_byte,
    noise,
    reduce_scatter_single,
    stall,
)

Op = dist.ReduceOp
OPS = {"sum": Op.SUM, "avg": Op.AVG, "min": Op.MIN, "max": Op.MAX}


def blank(*shape, dtype, device):
    return torch.zeros(shape, dtype=torch.uint8, device=device).view(dtype)


def filled(value, count, device):
    return torch.full((count,), float(value), device=device).to(E4M3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [*BYTE_FLOATS, torch.uint8, torch.int8], ids=str)
def test_every_byte_survives_every_move(group, device, dtype):
    rank, other = group.rank(), 1 - group.rank()
    both = torch.stack([every_byte(0), every_byte(1)])
    x = both[rank].to(device).view(dtype)
    shared = both[rank].to(device, copy=True).view(dtype)
    gathered = blank(2, 256, dtype=dtype, device=device)
    single, listed, batched, sent = blank(4, 256, dtype=dtype, device=device)
    scattered = blank(128, dtype=dtype, device=device)

    dist.broadcast(shared, 1, group)
    dist.gather(x, list(gathered) if rank == 0 else None, 0, group)
    dist.scatter(scattered, list(x.chunk(2)) if rank == 1 else None, 1, group)
    dist.all_to_all_single(single, x, group=group)
    dist.all_to_all(list(listed.chunk(2)), list(x.chunk(2)), group)
    swap = [dist.P2POp(dist.isend, x, other, group), dist.P2POp(dist.irecv, batched, other, group)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    if rank == 0:
        dist.send(x, 1, group)
    else:
        dist.recv(sent, 0, group)

    halves = both.chunk(2, dim=1)[rank]
    expected = [both[1], halves[1], halves.flatten(), halves.flatten(), both[other]]
    for actual, wanted in zip([shared, scattered, single, listed, batched], expected, strict=True):
        assert_same(actual.view(torch.uint8), wanted)
    assert_same((sent if rank else gathered).view(torch.uint8), both[0] if rank else both)


@pytest.mark.ranks(2)
def test_a_receive_from_anyone_names_its_sender(group):
    x = filled(group.rank(), 4, "cpu")
    if group.rank() == 1:
        dist.send(x, 0, group)
    else:
        assert dist.recv(x, group=group) == 1
    assert x.float().tolist() == [1] * 4


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_fp8_is_reduced_in_fp32_and_rounded_once(group, device, dtype):
    rank = group.rank()
    inputs = [noise(6, 50, seed=r).mul(20).clamp(-224, 224).to(dtype) for r in range(3)]
    checks = []
    for name, op in OPS.items():
        total, rooted, x = (inputs[rank].to(device, copy=True) for _ in range(3))
        single = blank(2, 50, dtype=dtype, device=device)
        uneven = blank([5, 0, 1][rank], 50, dtype=dtype, device=device)
        dist.all_reduce(total, op, group)
        dist.reduce(rooted, 1, op, group)
        reduce_scatter_single(single, x, op, group)
        dist.reduce_scatter(uneven, list(x.split([5, 0, 1])), op, group)
        expected = plain_reduction(inputs, name)
        checks += [
            (total, expected),
            (rooted, expected if rank == 1 else inputs[rank]),
            (single, expected.chunk(3)[rank]),
            (uneven, expected.split([5, 0, 1])[rank]),
            (x, inputs[rank]),
        ]
    for actual, expected in checks:
        assert_same(actual, expected)


@pytest.mark.ranks(4)
def test_an_fp8_sum_is_not_rounded_at_each_hop(group, device):
    x = filled(16 if group.rank() == 0 else 1, 64, device)
    dist.all_reduce(x, group=group)
    # 19, rounded once. Each 1 alone would vanish beside 16.
    assert x.float().tolist() == [20] * 64


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_bytes_take_bitwise_reductions(group, device, dtype):
    inputs = [every_byte(rank * 37).view(dtype) for rank in range(2)]
    for op, combine in ((Op.BAND, operator.and_), (Op.BOR, operator.or_), (Op.BXOR, operator.xor)):
        x = inputs[group.rank()].to(device, copy=True)
        dist.all_reduce(x, op, group)
        assert_same(x, functools.reduce(combine, inputs))


@pytest.mark.ranks(2)
def test_refusals_send_nothing(group, device):
    def zeros(count, dtype=E4M3):
        return blank(count, dtype=dtype, device=device)

    def unchecked_all_to_all(output, x, group):
        group.alltoall_base(output, x, [], [])

    premul = dist._make_nccl_premul_sum(0.5)
    refusals = [
        (dist.all_reduce, [zeros(4, torch.float8_e8m0fnu)], ValueError, "can only be moved"),
        (dist.all_reduce, [zeros(4, torch.float4_e2m1fn_x2)], ValueError, "can only be moved"),
        (dist.all_reduce, [zeros(4), Op.PRODUCT], ValueError, "takes sum, avg, min, max"),
        (dist.all_reduce, [zeros(4), premul], ValueError, "PREMUL_SUM"),
        (dist.all_reduce, [zeros(1).expand(4)], ValueError, "expanded"),
        (reduce_scatter_single, [zeros(3), zeros(4)], ValueError, "has 4 elements; it takes 3"),
        (reduce_scatter_single, [zeros(2, E5M2), zeros(4)], TypeError, "must be Float8_e4m3fn"),
        (dist.reduce_scatter, [zeros(2), [zeros(2)]], ValueError, "one for each of 2 ranks"),
        # dist.all_to_all_single compares the dtypes itself.
        (unchecked_all_to_all, [zeros(4, E5M2), zeros(4)], TypeError, "must be Float8_e4m3fn"),
    ]
    with counted(group) as added:
        for call, arguments, error, message in refusals:
            with pytest.raises(error, match=message):
                call(*arguments, group=group)
    x = filled(1, 4, device)
    dist.all_reduce(x, group=group)
    assert added["collectives"] == 0
    assert x.float().tolist() == [2] * 4


@pytest.mark.ranks(2)
def test_the_handles_of_fp8_calls_hold_fp8(group, device):
    x = filled(1 + group.rank(), 4, device)
    stall(device, 20)
    work = dist.all_reduce(x, group=group, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0].float() * 2).wait()
    assert work.wait()
    # On 2.16, dist.broadcast hands the backend a view as bytes.
    shared = group.broadcast(x, 0).get_future().wait()
    assert doubled.tolist() == [6] * 4
    assert work.is_completed()
    assert work.result()[0].data_ptr() == x.data_ptr()
    assert (work.result()[0].dtype, shared[0].dtype) == (E4M3, E4M3)


@pytest.mark.ranks(2)
def test_asynchronous_calls_run_in_turn_as_on_nccl(group, gpu):
    x, gathered = filled(group.rank(), 1 << 16, gpu), blank(2 << 16, dtype=E4M3, device=gpu)
    stall(gpu, 20)
    dist.broadcast(x, 1, group, async_op=True)
    dist.all_reduce(x, group=group, async_op=True)
    all_gather_single(gathered, x, group, async_op=True).wait()
    assert gathered.float().unique().tolist() == [2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("names_device", [False, True])
@pytest.mark.parametrize("async_ops", [False, True])
def test_coalesced_fp8_reductions(group, device, names_device, async_ops):
    rank = group.rank()
    small, large = filled(1 + rank, 2, device), filled(2 + rank, 600, device)
    wide = torch.full((2,), 1.001 + rank, device=device)
    parts = [blank(count, dtype=E4M3, device=device) for count in (1, 300)]
    named = small.device if names_device else None
    with _coalescing_manager(group, named, async_ops) as manager:
        reduce_scatter_single(parts[0], small, Op.MAX, group)
        reduce_scatter_single(parts[1], large, Op.MAX, group)
    manager.wait()
    with counted(group) as added:
        with _coalescing_manager(group, named, async_ops) as manager:
            for x in (small, wide, large):
                dist.all_reduce(x, group=group)
        manager.wait()
    assert [x.float().unique().tolist() for x in (*parts, small, large)] == [[2], [3], [3], [5]]
    assert_same(wide, torch.full((2,), 1.001) + torch.full((2,), 2.001))
    assert added["collectives"] == 2


@pytest.mark.ranks(2)
def test_an_fp8_sum_between_a_send_and_its_receive(group, device):
    rank, other = group.rank(), 1 - group.rank()
    x, total, received = (filled(1 + rank, 64, device) for _ in range(3))
    with _coalescing_manager(group, x.device, async_ops=True) as manager:
        dist.isend(x, other, group)
        dist.reduce(total, 0, group=group, async_op=True)
        dist.irecv(received, other, group)
    manager.wait()
    assert received.float().unique().tolist() == [1 + other]
    assert total.float().unique().tolist() == [2 if rank else 3]


@pytest.mark.ranks(2)
def test_the_future_of_coalesced_calls_holds_all_their_outputs(group):
    narrow, wide = filled(1, 4, "cpu"), torch.full((4,), float(group.rank()))
    with _coalescing_manager(group, wide.device, async_ops=True) as manager:
        dist.broadcast(wide, 1, group, async_op=True)
        dist.reduce(narrow, 0, Op.MAX, group, async_op=True)
    (work,) = manager.works
    outputs = work.get_future().wait()
    # Gloo completes a future before its work.
    work.wait()
    assert [x.dtype for x in outputs] == [x.dtype for x in work.result()] == [torch.float32, E4M3]
    assert [x.float().tolist() for x in outputs] == [[1] * 4] * 2


@pytest.mark.ranks(2)
def test_a_thread_coalesces_cpu_calls_beside_anothers_block(group, device):
    def share(x, meanwhile=lambda: None):
        # _coalescing_manager keeps state of its own for the group.
        group._start_coalescing(x.device)
        dist.broadcast(x, 1, group, async_op=True)
        meanwhile()
        group._end_coalescing(x.device).wait()

    x, background = filled(group.rank(), 4, device), filled(2 * group.rank(), 4, "cpu")
    with ThreadPoolExecutor(1) as pool:
        share(x, lambda: pool.submit(share, background).result())
    assert (x.float().tolist(), background.float().tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.ranks(2)
def test_the_functions_refuse_an_open_nccl_group(group, gpu):
    x = torch.ones(256, device=gpu)
    with (
        _coalescing_manager(group, x.device),
        pytest.raises(NotImplementedError, match="outside _coalescing_manager"),
    ):
        fp8comm.all_reduce(x, group=group)


@pytest.mark.ranks(2)
def test_functional_fp8_collectives(group, device):
    x, ops = filled(1 + group.rank(), 4, device), torch.ops._c10d_functional
    results = [
        ops.all_reduce(x, "avg", group.group_name),
        ops.reduce_scatter_tensor(x, "sum", 2, group.group_name),
        ops.all_to_all_single(x, [2, 2], [2, 2], group.group_name),
        *ops.all_reduce_coalesced([x, x], "min", group.group_name),
    ]
    values = [functional.wait_tensor(result).float().tolist() for result in results]
    assert values == [[1.5] * 4, [3] * 2, [1, 1, 2, 2], [1] * 4, [1] * 4]
