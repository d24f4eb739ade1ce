import math
import random

import pytest
import torch
import torch.distributed as dist

import fp8comm
from reference import plain_reduction, slice_sum
from samples import (
    E4M3,
    REDUCIBLE,
    SCALINGS,
    WIDE,
    afresh,
    assert_refused,
    assert_same,
    counted,
    noise,
    pattern,
    random_recipe,
    random_sizes,
)

# By ranks, and ranks a node: the relative error of a reduce-scatter and of an all-reduce.
GAUSSIAN_ERRORS = {(2, 2): (0.018, 0.031), (4, 4): (0.022, 0.034), (4, 2): (0.026, 0.036)}


def of_every_rank(x, group):
    copies = [torch.zeros_like(x, device="cpu") for _ in range(group.size())]
    dist.all_gather(copies, x.cpu().contiguous(), group)
    return copies


def relative_error(actual, exact):
    return float((actual.cpu().double() - exact).norm() / exact.norm())


def check_reduce_scatter(scaling, group, device, ranks_per_node=None):
    draw, ranks, rank = random.Random(f"{scaling} {group.size()}"), group.size(), group.rank()
    cases = [("sum", None, [3 * ranks, draw.randint(1, 300)]), ("avg", True, [300, 130])]
    cases.append(("sum", True, [ranks - 1, 2, 77] if scaling == "tile" else [1000]))
    for op, uneven, shape in cases:
        sizes = uneven and random_sizes(draw, shape[0], ranks)
        recipe, dtype, out_dtype = random_recipe(draw, scaling), *draw.choices(WIDE, k=2)
        inputs = [noise(*shape, dtype=dtype, seed=r) for r in range(ranks)]
        x = inputs[rank].to(device, copy=True)
        result = fp8comm.reduce_scatter(
            x, recipe, op=op, sizes=sizes, out_dtype=out_dtype, group=group
        )
        slices = [whole.split(sizes or shape[0] // ranks)[rank] for whole in inputs]
        total = slice_sum(slices, rank, recipe, ranks_per_node)
        assert_same(result, (total / ranks if op == "avg" else total).to(out_dtype))
        assert_same(x, inputs[rank])


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_reduce_scatter_equals_the_oracle(group, device, scaling):
    check_reduce_scatter(scaling, group, device)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_two_levels_equal_the_oracle(group, device, scaling):
    with afresh(group, FP8COMM_RANKS_PER_NODE="2"):
        check_reduce_scatter(scaling, group, device, ranks_per_node=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ranks_per_node", [4, 2])
def test_chunks_change_no_bit(group, device, ranks_per_node):
    x, nodes = noise(400, 300, seed=group.rank()).to(device), str(ranks_per_node)
    outcomes = []
    for chunk in ("256M", "64K"):
        settings = afresh(group, FP8COMM_RANKS_PER_NODE=nodes, FP8COMM_CHUNK_BYTES=chunk)
        with settings, counted(group) as added:
            results = [
                fp8comm.reduce_scatter(x, sizes=[330, 0, 69, 1]),
                fp8comm.all_reduce(x.clone()),
                fp8comm.all_to_all(x),
                fp8comm.broadcast(x.clone(), 3),
            ]
        outcomes.append((results, added["collectives"]))
    (whole, few), (chunked, many) = outcomes
    for actual, expected in zip(chunked, whole, strict=True):
        assert_same(actual, expected)
    assert many > few


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_all_reduce_gives_every_rank_the_same_bits(group, device, scaling):
    for op, shape, dtype in (("sum", (300, 131), WIDE[1]), ("avg", (2, 3, 50), WIDE[0])):
        inputs = [noise(*shape, dtype=dtype, seed=rank) for rank in range(group.size())]
        x = inputs[group.rank()].to(device, copy=True)
        assert fp8comm.all_reduce(x, scaling, op=op, group=group) is x
        for theirs in of_every_rank(x, group):
            assert_same(x, theirs)
        exact = torch.stack(inputs).double().sum(0) / (group.size() if op == "avg" else 1)
        assert 0.01 < relative_error(x, exact) < 0.05


@pytest.mark.ranks(2, 4)
def test_the_error_on_gaussian_data(group, device):
    ranks, rank = group.size(), group.rank()
    inputs = torch.randn(ranks, 256, 512, generator=torch.Generator().manual_seed(0))
    exact = inputs.double().sum(0)
    for ranks_per_node in sorted({2, ranks}):
        x = inputs[rank].to(device, copy=True)
        with afresh(group, FP8COMM_RANKS_PER_NODE=str(ranks_per_node)):
            part = fp8comm.reduce_scatter(x, group=group)
            fp8comm.all_reduce(x, group=group)
        assert_same(x, of_every_rank(x, group)[0])
        errors = relative_error(part, exact.chunk(ranks)[rank]), relative_error(x, exact)
        assert errors == pytest.approx(GAUSSIAN_ERRORS[ranks, ranks_per_node], rel=0.05)


@pytest.mark.ranks(4)
def test_the_bytes_that_leave_a_node(group, device):
    x = torch.ones(64, 1024, dtype=torch.bfloat16, device=device)
    with counted(group) as one_node:
        fp8comm.reduce_scatter(x)
    with afresh(group, FP8COMM_RANKS_PER_NODE="2"), counted(group) as two_nodes:
        fp8comm.reduce_scatter(x)
    # A ring sends three of the four slices over each link, and one link leaves each node.
    ring = x.nbytes * 3 // 4
    assert (one_node["collectives"], two_nodes["collectives"]) == (1, 2)
    assert (one_node["original_bytes"], one_node["internode_bytes"]) == (ring, 0)
    assert 0.5 * ring < one_node["wire_bytes"] <= 0.52 * ring
    assert x.numel() / 4 < two_nodes["internode_bytes"] <= 0.53 * ring / 2


@pytest.mark.ranks(3, backends=["fp8", "gloo"])
def test_small_shapes(group, device):
    shapes = [[], [1], [7], [2, 3, 5], [0, 4]]
    value = torch.tensor(7 * 2 ** group.rank(), dtype=torch.bfloat16, device=device)
    totals = [fp8comm.all_reduce(value.expand(shape).clone(), group=group) for shape in shapes]
    for total, shape in zip(totals, shapes, strict=True):
        assert_same(total, torch.full(shape, 49, dtype=torch.bfloat16))


@pytest.mark.ranks(1)
def test_one_rank_rounds_nothing(group, device):
    x = noise(3, 200)
    assert_same(fp8comm.all_reduce(x.to(device, copy=True), op="avg", group=group), x)


@pytest.mark.ranks(2)
def test_strided_views(group, device):
    expected = torch.ones(6, 300, dtype=torch.bfloat16)
    expected[:, ::2] = pattern(6, 150)
    base = expected.to(device, copy=True)
    version = base._version
    part = fp8comm.reduce_scatter(base[:, ::2], group=group)
    fp8comm.all_reduce(base[:, ::2], group=group)
    expected[:, ::2] *= 2
    assert_same(part, expected[:, ::2].chunk(2)[group.rank()])
    assert_same(base, expected)
    assert base._version > version


@pytest.mark.ranks(2)
def test_parameters_and_inference_tensors(group, device):
    weight = torch.nn.Parameter(pattern(16, 15).to(device).t())
    with torch.inference_mode():
        activation = pattern(16, 15).to(device).t()
    with torch.no_grad():
        fp8comm.all_reduce(weight, group=group)
    fp8comm.all_reduce(activation, group=group)
    assert_same(weight.detach(), pattern(16, 15).t() * 2)
    assert_same(activation, pattern(16, 15).t() * 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("poisoner", [0, 1])
def test_nan_and_inf_never_turn_finite(group, device, poison, poisoner):
    x = torch.tensor([1, poison, 2, 4] if group.rank() == poisoner else [1.0] * 4, device=device)
    part = fp8comm.reduce_scatter(x, group=group)
    fp8comm.all_reduce(x, group=group)
    clean = fp8comm.all_reduce(torch.full((4,), 7.0, device=device), group=group)
    assert not x[1].isfinite()
    assert part[1].isfinite() == (group.rank() == 1)
    assert clean.tolist() == [14] * 4


@pytest.mark.ranks(2)
def test_a_sum_that_overflows_fp16_is_inf(group, device):
    x = torch.tensor([57344, -57344, 8192] * 2, dtype=torch.float16, device=device)
    part = fp8comm.reduce_scatter(x, group=group)
    widened = fp8comm.reduce_scatter(x, out_dtype=torch.float32, group=group)
    mean = fp8comm.all_reduce(x.clone(), op="avg", group=group)
    total = fp8comm.all_reduce(x.clone(), group=group)
    assert part.tolist() * 2 == total.tolist() == [math.inf, -math.inf, 16384] * 2
    assert widened.tolist() == [114688, -114688, 16384]
    assert_same(mean, x)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_plain_fp8(group, device, dtype):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(256, (3, 9, 301), generator=generator).byte().view(dtype)
    x, sizes, outcomes = inputs[group.rank()].to(device), [7, 0, 2], []
    for op in ("sum", "avg", "min", "max"):
        expected = plain_reduction(inputs.unbind(), op).float()
        part = fp8comm.reduce_scatter(x, op=op, sizes=sizes, group=group)
        total = fp8comm.all_reduce(x.clone(), op=op, group=group)
        outcomes += [(part, expected.split(sizes)[group.rank()]), (total, expected)]
    for actual, expected in outcomes:
        assert actual.dtype == dtype
        # Neither a NaN's bits nor the sign of the least of two zeros is defined.
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.ranks(4)
def test_plain_fp8_is_rounded_once(group, device):
    """Hop by hop, each 1 would be lost."""
    x = torch.full((4,), 16.0 if group.rank() == 0 else 1.0).to(E4M3).to(device)
    assert fp8comm.all_reduce(x).float().tolist() == [20] * 4


@pytest.mark.ranks(2)
def test_an_unquantized_average(group, device):
    x = (torch.arange(1.0, 5) + 2 * group.rank()).to(E4M3).to(device)
    mean = fp8comm.reduce_scatter(x, op="avg", group=group)
    assert mean.float().tolist() == [[2, 3], [4, 5]][group.rank()]


@pytest.mark.ranks(2)
def test_a_refusal_sends_nothing_and_spares_the_group(group, device):
    x = pattern(4, 16).to(device)
    codes = x.to(E4M3)
    common = [
        (x.long(), {}, TypeError, "dtype of x is torch.int64"),
        (codes.view(torch.uint8), {}, TypeError, "dtype of x is torch.uint8"),
        (codes.view(torch.float8_e8m0fnu), {}, ValueError, "sum of e8m0fnu has no meaning"),
        (
            codes.view(torch.float4_e2m1fn_x2).t(),
            {},
            ValueError,
            "e2m1fn_x2",
        ),
        (fp8comm.quantize(x), {}, TypeError, "x is a ScaledTensor"),
        (x, {"op": "max"}, ValueError, "op is 'max'; torch.bfloat16 takes one of sum, avg$"),
        (codes, {"op": "prod"}, ValueError, "op is 'prod'; .* sum, avg, min, max"),
        (x, {"op": dist.ReduceOp.SUM}, TypeError, "it takes a name"),
        (x, {"recipe": None}, TypeError, "recipe is None"),
        (x[0], {"recipe": "tile"}, ValueError, "two dimensions"),
    ]
    scatter_only = [
        (x[0, 0], {}, ValueError, "x has 0 dimensions"),
        (x[:3], {}, ValueError, "length 3.*2 ranks"),
        (x, {"sizes": [4]}, ValueError, "takes 2 lengths"),
        (x, {"sizes": [1, 2]}, ValueError, "add up to 4"),
        (x, {"out_dtype": E4M3}, TypeError, "out_dtype is torch.float8_e4m3fn"),
        (codes, {"out_dtype": torch.half}, ValueError, "without scales"),
    ]
    expanded = (x[0].expand(4, 16), {}, ValueError, "x is expanded")
    trained = (x.clone().requires_grad_(), {}, ValueError, "x requires grad")
    assert_refused(fp8comm.reduce_scatter, common + scatter_only, group)
    assert_refused(fp8comm.all_reduce, [*common, expanded, trained], group)
    assert_same(fp8comm.all_reduce(x, group=group), pattern(4, 16) * 2)
