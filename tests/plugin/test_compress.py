"""fp8comm.compress, on torch.distributed's own calls."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _coalescing_manager
from torch.distributed import _functional_collectives as functional

import fp8comm
from reference import over_the_wire, slice_sum
from samples import (
    E4M3,
    E5M2,
    SCALINGS,
    WIDE,
    all_gather_single,
    assert_same,
    counted,
    fallbacks,
    noise,
    reduce_scatter_single,
    stall,
    temporary,
)

Op = dist.ReduceOp
BLOCK = fp8comm.Recipe()
EVERYTHING = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


def everything(recipe="block", min_bytes=0):
    return fp8comm.compress(recipe, collectives=EVERYTHING, min_bytes=min_bytes)


def inputs_of(group, *shape, dtype=torch.float32):
    return [noise(*shape, dtype=dtype, seed=rank) for rank in range(group.size())]


def own(inputs, group, device):
    return inputs[group.rank()].to(device, copy=True)


def scattered(inputs, owner, recipe=BLOCK, sizes=None):
    slices = [x.split(sizes or len(x) // len(inputs))[owner] for x in inputs]
    return slice_sum(slices, owner, recipe)


def summed(inputs, recipe=BLOCK):
    """Of vectors that hold the same number of whole blocks for each rank."""
    sums = [scattered(inputs, owner, recipe) for owner in range(len(inputs))]
    return over_the_wire(torch.cat(sums), recipe, inputs[0].dtype)


def is_quantized(group, count=256, device="cpu"):
    """Whether an all-reduce of that many fp32 values loses a bit that FP8 cannot hold."""
    x = torch.ones(count, device=device)
    x[0] = 1 + 2**-10
    dist.all_reduce(x, group=group)
    return (x[0] / x[1]).item() != 1 + 2**-10 or x[1].item() != group.size()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_reductions_match_the_oracle(group, device, dtype):
    rank, inputs = group.rank(), inputs_of(group, 768, dtype=dtype)
    total, x = own(inputs, group, device), own(inputs, group, device)
    mean, sizes = x.new_empty(256), [700, 0, 68]
    uneven = x.new_empty(sizes[rank])
    with counted(group) as added, fallbacks(group) as exact, fp8comm.compress(min_bytes=0):
        dist.all_reduce(total, group=group)
        reduce_scatter_single(mean, x, Op.AVG, group)
        dist.reduce_scatter(uneven, list(x.split(sizes)), group=group)
    assert_same(total, summed(inputs))
    assert_same(mean, (scattered(inputs, rank) / 3).to(dtype))
    assert_same(uneven, scattered(inputs, rank, sizes=sizes).to(dtype))
    assert_same(x, inputs[rank])
    assert added["wire_bytes"] < 0.6 * added["original_bytes"]
    assert exact == {}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_each_rank_has_its_own_premultiplier(group, device, as_tensor):
    rank, inputs, factors = group.rank(), inputs_of(group, 512), [0.5, 3.0]
    x, part = own(inputs, group, device), torch.empty(256, device=device)
    factor = torch.tensor([factors[rank]], device=device) if as_tensor else factors[rank]
    with fp8comm.compress(min_bytes=0):
        reduce_scatter_single(part, x, dist._make_nccl_premul_sum(factor), group)
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor), group, async_op=True).wait()
    scaled = [each * by for each, by in zip(inputs, factors, strict=True)]
    assert_same(part, scattered(scaled, rank))
    assert_same(x, summed(scaled))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_matrices_keep_their_scale_groups(group, device, scaling):
    recipe, rank = fp8comm.Recipe(scaling, E5M2), group.rank()
    inputs = inputs_of(group, 6, 200)
    x, total = own(inputs, group, device), own(inputs, group, device)
    part, whole, routed = x.new_empty(3, 200), x.new_empty(12, 200), torch.empty_like(x)
    with everything(recipe):
        reduce_scatter_single(part, x, group=group)
        all_gather_single(whole, x, group)
        dist.all_to_all_single(routed, x, group=group)
        dist.all_reduce(total, group=group)
    assert_same(total, fp8comm.all_reduce(x, recipe, group=group))
    assert_same(part, scattered(inputs, rank, recipe))
    assert_same(whole, over_the_wire(torch.cat(inputs), recipe))
    assert_same(routed, torch.cat([over_the_wire(x.chunk(2)[rank], recipe) for x in inputs]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("scaling", "shape"), [("row", [512]), ("tile", [512]), ("row", [512, 1])])
def test_a_flat_buffer_is_cut_into_blocks(group, device, scaling, shape):
    inputs = [x * torch.logspace(0, -12, 512) for x in inputs_of(group, 512)]
    x = own(inputs, group, device).view(shape)
    part = torch.empty_like(x[:256])
    with fp8comm.compress(scaling, min_bytes=0):
        reduce_scatter_single(part, x, group=group)
        dist.all_reduce(x, group=group)
    assert_same(part.flatten(), scattered(inputs, group.rank()))
    assert_same(x.flatten(), summed(inputs))


@pytest.mark.ranks(2)
def test_gathers_and_all_to_alls_are_exact_unless_named(group, device):
    rank, inputs = group.rank(), inputs_of(group, 512)
    x = own(inputs, group, device)
    whole, routed = x.new_empty(1024), torch.empty_like(x)
    with counted(group) as added, fallbacks(group) as exact, fp8comm.compress(min_bytes=0):
        all_gather_single(whole, x, group)
        dist.all_to_all_single(routed, x, group=group)
        dist.broadcast(x, 0, group)
    assert_same(whole, torch.cat(inputs))
    assert_same(routed, torch.cat([x.chunk(2)[rank] for x in inputs]))
    assert_same(x, inputs[0])
    assert (added["collectives"], exact) == (0, {})


@pytest.mark.ranks(2)
def test_lists_of_uneven_parts(group, device):
    rank, whole = group.rank(), noise(5, 160)
    gathered = torch.zeros_like(whole, device=device)
    routed = gathered.new_empty(2, [4, 1][rank], 160)
    parts = whole.to(device).split([4, 1])
    with everything():
        dist.all_gather(list(gathered.split([4, 1])), parts[rank], group)
        dist.all_to_all(list(routed), list(parts), group)
    expected = over_the_wire(whole, BLOCK, whole.dtype)
    assert_same(gathered, expected)
    assert_same(routed, torch.stack([expected.split([4, 1])[rank]] * 2))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("min_bytes", [8 * 512, 8 * 512 + 1])
def test_the_largest_input_decides_an_all_to_all(group, device, min_bytes):
    """Rank 0 sends eight rows. Rank 1 sends one and rank 2 none, in tensors of another shape."""
    rank, rows = group.rank(), [[1, 7, 0], [1, 0, 0], [0, 0, 0]]
    inputs = [noise(sum(row), 128, dtype=torch.float32, seed=r) for r, row in enumerate(rows)]
    x, sent, received = own(inputs, group, device), rows[rank], [row[rank] for row in rows]
    routed = x.new_empty(sum(received), 128)
    with fallbacks(group) as exact, everything(min_bytes=min_bytes):
        if rank == 0:
            dist.all_to_all_single(routed, x, received, sent, group)
        else:
            flat = [[128 * count for count in sizes] for sizes in (received, sent)]
            dist.all_to_all_single(routed.view(-1), x.view(-1), *flat, group)
    expected = torch.cat([x.split(row)[rank] for x, row in zip(inputs, rows, strict=True)])
    small = min_bytes > inputs[0].nbytes
    assert_same(routed, expected if small else over_the_wire(expected, BLOCK))
    assert exact == ({"small": 1} if small else {})


@pytest.mark.ranks(2)
def test_one_rank_may_leave_out_its_equal_sizes(group, device):
    rank, whole = group.rank(), noise(4, 128)
    sizes = [None, [1, 3]][rank]
    x = whole[: [2, 4][rank]].to(device)
    routed = torch.empty_like(x)
    with everything():
        dist.all_to_all_single(routed, x, sizes, sizes, group)
    assert_same(routed, over_the_wire(whole[[[0, 0], [1, 1, 2, 3]][rank]], BLOCK, whole.dtype))


@pytest.mark.ranks(2)
def test_strides_and_aliases_may_differ_among_ranks(group, device):
    rank, inputs = group.rank(), inputs_of(group, 512)
    x = own(inputs, group, device)
    strided = x.repeat_interleave(2)[::2] if rank else x.clone()
    whole = x.repeat(2)
    with everything():
        dist.all_reduce(strided, group=group, async_op=True).wait()
        all_gather_single(whole, whole[:512], group)
        reduce_scatter_single(x[:256], x, group=group)
    assert_same(strided, summed(inputs))
    assert_same(whole, over_the_wire(torch.cat(inputs), BLOCK))
    assert_same(x[:256], scattered(inputs, rank))


@pytest.mark.ranks(2)
def test_what_stays_exact_is_counted(group, device):
    inputs = inputs_of(group, 512)
    x = own(inputs, group, device)
    small, largest, double, whole = x[:511].clone(), x.clone(), x.double(), (x * 1000).int()
    codes = torch.ones(4096, device=device).to(E4M3)
    with fallbacks(group) as exact, fp8comm.compress(min_bytes=x.nbytes):
        for tensor in (small, double, whole, codes, x):
            dist.all_reduce(tensor, group=group)
        dist.all_reduce(largest, Op.MAX, group)
    assert_same(small, (inputs[0] + inputs[1])[:511])
    assert_same(double, inputs[0].double() + inputs[1].double())
    assert_same(whole, (inputs[0] * 1000).int() + (inputs[1] * 1000).int())
    assert_same(largest, torch.maximum(*inputs))
    assert_same(x, summed(inputs))
    assert exact == {"small": 1, "dtype": 2, "op": 1}


@pytest.mark.ranks(2)
def test_what_only_gloo_takes_stays_exact(group):
    inputs = inputs_of(group, 512)
    sparse, pair = inputs[group.rank()].to_sparse(), [x.clone() for x in inputs]
    objects = [None] * 2
    with fallbacks(group) as exact, everything():
        dist.all_reduce(sparse, group=group)
        group.allreduce(pair).wait()
        dist.all_gather_object(objects, inputs[group.rank()], group)
    assert_same(sparse.to_dense(), inputs[0] + inputs[1])
    assert_same(pair[0], 2 * (inputs[0] + inputs[1]))
    assert_same(torch.cat(objects), torch.cat(inputs))
    assert exact == {"sparse": 1, "multi_tensor": 1, "dtype": 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("names_device", [False, True])
def test_each_tensor_of_a_coalesced_call_is_judged_alone(group, device, names_device):
    rank, inputs = group.rank(), inputs_of(group, 512)
    large = own(inputs, group, device)
    both = [large, large[:6].clone()]
    parts, wholes = ([x.new_empty(len(x) * n // 2) for x in both] for n in (1, 4))
    named = large.device if names_device else None
    with fallbacks(group) as exact, everything(min_bytes=1024):
        for call, outputs in ((reduce_scatter_single, parts), (all_gather_single, wholes)):
            with _coalescing_manager(group, named, async_ops=True) as manager:
                for output, x in zip(outputs, both, strict=True):
                    call(output, x, group=group)
            manager.wait()
        with _coalescing_manager(group, named):
            for x in both:
                dist.all_reduce(x, group=group)
    total = (inputs[0] + inputs[1])[:6]
    assert_same(parts[0], scattered(inputs, rank))
    assert_same(parts[1], total.chunk(2)[rank])
    assert_same(wholes[0], over_the_wire(torch.cat(inputs), BLOCK))
    assert_same(wholes[1], torch.cat([x[:6] for x in inputs]))
    assert_same(both[0], summed(inputs))
    assert_same(both[1], total)
    assert exact == {"small": 3}


@pytest.mark.ranks(2)
def test_an_input_may_be_dropped_while_in_flight(group, device):
    inputs = inputs_of(group, 512)
    source, part = own(inputs, group, device), torch.empty(256, device=device)
    stall(device, 50)
    with fp8comm.compress(min_bytes=0):
        work = reduce_scatter_single(part, source.clone(), group=group, async_op=True)
        torch.full_like(source, torch.nan)
        total = functional.all_reduce(source, "sum", group).wait()
    assert_same(work.get_future().wait()[0], scattered(inputs, group.rank()))
    assert_same(total, summed(inputs))


@pytest.mark.ranks(2)
def test_the_librarys_own_traffic_is_left_alone(group, device):
    x = noise(3, 256, seed=group.rank()).to(device)

    def run():
        with counted(group) as added, fallbacks(group) as exact:
            results = [
                fp8comm.all_gather(x, "tensor", group=group),
                fp8comm.all_to_all(x[:2], group=group),
                fp8comm.all_reduce(x.clone(), group=group),
            ]
        return torch.cat(results), added, exact

    outside = run()
    with everything(fp8comm.Recipe("mx", E5M2)):
        inside = run()
    assert_same(inside[0], outside[0])
    assert inside[1:] == (outside[1], {})


@pytest.mark.ranks(2)
def test_blocks_nest_and_end_on_an_exception(group):
    def fail_in_an_exact_block():
        with fp8comm.compress(collectives=()):
            seen.append(is_quantized(group))
            raise KeyError

    seen = [is_quantized(group)]
    with fp8comm.compress(min_bytes=0):
        seen.append(is_quantized(group))
        with pytest.raises(KeyError):
            fail_in_an_exact_block()
        seen.append(is_quantized(group))
    seen.append(is_quantized(group))
    assert seen == [False, True, False, True, False]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("named", [False, True], ids=["every_group", "one_group"])
def test_a_block_within_a_compiled_function(group, named):
    def inside_and_after(x):
        with fp8comm.compress(group=group if named else None, min_bytes=0):
            inside = functional.all_reduce(x, "sum", group) + 0
        return inside, functional.all_reduce(x, "sum", group) + 0

    inputs = inputs_of(group, 512)
    torch._dynamo.reset()
    compiled = torch.compile(inside_and_after, backend="aot_eager")
    for inside, after in [compiled(own(inputs, group, "cpu")) for _ in range(2)]:
        assert_same(inside, summed(inputs))
        assert_same(after, sum(inputs))


@pytest.mark.ranks(2)
def test_the_default_starts_at_one_mebibyte(group):
    with fp8comm.compress():
        seen = [is_quantized(group, count) for count in (2**18 - 1, 2**18)]
    assert seen == [False, True]


@pytest.mark.ranks(2)
def test_other_threads_are_covered(group, device):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_quantized(group)))
    x = torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda _: seen.append(is_quantized(group, device=device)))
    with fp8comm.compress(min_bytes=0):
        x.sum().backward()
        thread.start()
        thread.join()
    assert seen == [True, True]


@pytest.mark.ranks(4)
def test_which_groups_are_covered(group):
    with (
        fp8comm.compress(min_bytes=0),
        temporary(dist.new_group()) as later,
        temporary(dist.new_group(backend="gloo")) as gloo,
    ):
        seen = [is_quantized(later), is_quantized(gloo)]
        with fp8comm.compress(group=later):
            seen += [is_quantized(later), is_quantized(group)]
        with pytest.raises(ValueError, match='group has backend "gloo"'):
            fp8comm.compress(group=gloo).__enter__()
    assert seen == [True, False, False, True]


@pytest.mark.ranks(1)
def test_one_rank_loses_nothing(group, device):
    x = noise(512).to(device)
    whole = torch.empty_like(x)
    with fallbacks(group) as exact, everything():
        all_gather_single(whole, x, group)
    assert_same(whole, x)
    assert exact == {}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, 'no group has backend "fp8"'),
        ({"recipe": "blok"}, ValueError, "blok"),
        ({"collectives": "all_reduce"}, TypeError, "a list of names"),
        ({"collectives": ["allreduce"]}, ValueError, "it takes all_reduce, reduce_scatter"),
        ({"min_bytes": -1}, ValueError, "min_bytes is -1"),
        ({"min_bytes": 1e6}, TypeError, "it takes an int"),
        ({"group": "world"}, TypeError, "it takes a ProcessGroup"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message), fp8comm.compress(**arguments):
        pass
