"""The backward of each collective is its transpose, with the forward's recipe."""

import pytest
import torch
from torch.autograd import forward_ad

import fp8comm
from fp8comm import Recipe
from reference import over_the_wire, slice_sum
from samples import (
    E4M3,
    E5M2,
    SCALINGS,
    assert_refused,
    assert_same,
    counted,
    noise,
    pattern,
    shard,
)

RECIPES = [Recipe(scaling) for scaling in SCALINGS] + [Recipe("block", E5M2, pow2=True)]


def gradient(function, x, grad, *arguments, **keywords):
    x = x.detach().requires_grad_()
    result = function(x, *arguments, **keywords)
    assert_same(result.detach(), function(x.detach(), *arguments, **keywords))
    result.backward(grad.to(x.device))
    return x.grad


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sizes", [None, [140, 0, 10]], ids=["even", "uneven"])
@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_a_gather_sums_the_gradients_of_its_shard(group, device, dim, sizes):
    shape, rank = [2, 2, 3, 130], group.rank()
    shape[dim] = 150
    x = shard(noise(*shape, dtype=torch.float32), group, device, sizes, dim)
    grads = [noise(*shape, seed=r + 1) for r in range(3)]
    keywords = {"dim": dim, "sizes": sizes, "out_dtype": torch.bfloat16, "group": group}
    results = [gradient(fp8comm.all_gather, x, grads[rank], r, **keywords) for r in RECIPES]
    slices = [grad.split(sizes or 50, dim)[rank] for grad in grads]
    for recipe, result in zip(RECIPES, results, strict=True):
        assert_same(result, slice_sum(slices, rank, recipe))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("op", "sizes"), [("sum", None), ("avg", None), ("avg", [5, 0, 1])])
def test_a_reduce_scatter_gathers_the_gradients(group, device, op, sizes):
    x, whole = noise(6, 130, seed=group.rank()).to(device), noise(6, 130, dtype=torch.float32)
    grad = shard(whole, group, device, sizes)
    keywords = {"op": op, "sizes": sizes, "out_dtype": torch.float32, "group": group}
    results = [gradient(fp8comm.reduce_scatter, x, grad, r, **keywords) for r in RECIPES]
    # A GPU divides by a number in its own way.
    share = (whole.to(device) / (3 if op == "avg" else 1)).cpu()
    for recipe, result in zip(RECIPES, results, strict=True):
        assert_same(result, over_the_wire(share, recipe, torch.bfloat16))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sent", [None, [[3, 0], [2, 4]]], ids=["even", "uneven"])
def test_an_all_to_all_sends_the_gradients_back(group, device, sent):
    rank, table = group.rank(), sent or [[2, 2], [2, 2]]
    received = [[row[r] for row in table] for r in range(2)]
    x = noise(sum(table[rank]), 130).to(device)
    grads = [noise(sum(received[r]), 130, dtype=torch.half, seed=r + 1) for r in range(2)]
    keywords = {"out_dtype": torch.half, "group": group}
    if sent:
        keywords |= {"input_split_sizes": table[rank], "output_split_sizes": received[rank]}
    results = [gradient(fp8comm.all_to_all, x, grads[rank], r, **keywords) for r in RECIPES]
    slices = [grads[r].split(received[r])[rank] for r in range(2)]
    for recipe, result in zip(RECIPES, results, strict=True):
        assert_same(result, torch.cat([over_the_wire(s, recipe, x.dtype) for s in slices]))


@pytest.mark.ranks(2, backends=["fp8", "gloo"])
def test_a_backward_is_one_collective_and_has_a_backward(group):
    x = torch.nn.Parameter(pattern(4, 256))
    weights = pattern(8, 256).requires_grad_()
    whole = fp8comm.all_gather(x, group=group)
    with counted(group) as added:
        (first,) = torch.autograd.grad(whole, x, weights, create_graph=True)
    first.sum().backward()
    assert added["collectives"] == 1
    assert added["wire_bytes"] < 0.6 * added["original_bytes"]
    assert_same(first.detach(), 2 * shard(pattern(8, 256), group, "cpu"))
    assert_same(weights.grad, torch.ones_like(weights))


@pytest.mark.ranks(2)
def test_async_calls_have_gradients(group, device):
    x = shard(pattern(8, 256), group, device).requires_grad_()
    y, works = x, []
    for function in (fp8comm.all_gather, fp8comm.reduce_scatter, *[fp8comm.all_to_all] * 2):
        y, work = function(y, group=group, async_op=True)
        assert work.wait() is True
        works.append(work)
    y.backward(x.detach())
    assert_same(y.detach(), 2 * x.detach())
    assert_same(x.grad, 2 * x.detach())
    assert all(work.is_completed() for work in works)


@pytest.mark.ranks(2)
def test_what_has_no_backward_is_refused(group, device):
    x = pattern(4, 16).to(device).requires_grad_()
    codes = x.detach().to(E4M3).requires_grad_()
    plain = (codes, {}, ValueError, "x requires grad, but would get none")
    kept = (x, {"keep_fp8": True}, ValueError, "x requires grad, but keep_fp8")
    assert_refused(fp8comm.all_gather, [plain, kept], group)
    assert_refused(fp8comm.all_to_all, [plain, kept], group)
    assert_refused(fp8comm.reduce_scatter, [plain], group)
    with pytest.raises(ValueError, match=r"all_gather: .*part"):
        fp8comm.all_gather(x, sizes=[3, 5], group=group)
    with torch.no_grad():
        whole = fp8comm.all_gather(x, keep_fp8=True, group=group)
    assert_same(whole.dequantize(), pattern(4, 16).repeat(2, 1))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_tangent_is_refused(group, device):
    x = pattern(4, 16).to(device)
    with forward_ad.dual_level():
        refusal = (forward_ad.make_dual(x.clone(), x), {}, ValueError, "x has a forward-mode")
        for name in ("all_gather", "all_to_all", "reduce_scatter", "all_reduce"):
            assert_refused(getattr(fp8comm, name), [refusal], group)
        with pytest.raises(ValueError, match="quantize: x has a forward-mode tangent"):
            fp8comm.quantize(refusal[0])
        with pytest.raises(ValueError, match="item 1 has a forward-mode tangent"):
            fp8comm.cat([x, refusal[0]])
        assert_same(fp8comm.all_gather(x, group=group), x.repeat(2, 1))
