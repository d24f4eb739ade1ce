"""The functions as operators: compiled, they give what they give eagerly."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm import Recipe, ScaledTensor
from samples import (
    E4M3,
    E5M2,
    SCALINGS,
    assert_all_same,
    assert_same,
    counted,
    noise,
    pattern,
)

STOCHASTIC = Recipe(stochastic=True, seed=2**64 - 1)


def compiled(function, backend="aot_eager", **options):
    """It fails rather than compile again."""
    torch._dynamo.reset()
    once = torch._dynamo.config.patch(error_on_recompile=True)
    return once(torch.compile(function, fullgraph=True, backend=backend, **options))


def local_calls(x, given):
    tiles = fp8comm.quantize(x, Recipe("tile", E5M2, pow2=True))
    rows = fp8comm.quantize(x.t(), "row", amax=2.0)
    rebuilt = ScaledTensor(given.data, given.scale, given.recipe)
    return [
        tiles,
        rows.dequantize(torch.float32),
        fp8comm.quantize(x, "mx", amax=x.amax()),
        fp8comm.cat([rebuilt, fp8comm.quantize(x)]),
        fp8comm.cat([tiles.data, rows.data.t().view(E5M2)], -1),
        fp8comm.fill_empty_(x.to(E4M3)[:, ::2]),
        fp8comm.fill_empty_(x.int()),
    ]


def collective_calls(x, given, group):
    ranks, rows = group.size(), x.shape[0]
    total, work = fp8comm.all_reduce(x * 2, op="avg", group=group, async_op=True)
    work.wait()
    return [
        total,
        fp8comm.all_gather(x, "tensor", dim=1, out_dtype=torch.float32, group=group),
        fp8comm.all_gather(x, "mx", sizes=[rows] * ranks, keep_fp8=True, group=group),
        fp8comm.all_gather(given, group=group),
        fp8comm.all_to_all(given, keep_fp8=True, group=group),
        fp8comm.all_to_all(given.data, group=group),
        fp8comm.reduce_scatter(x, "row", sizes=[rows - 2, 2], group=group),
        fp8comm.reduce_scatter(given.data, op="max", group=group),
        fp8comm.broadcast(given, 1, group=group),
        fp8comm.broadcast(x, 0, group=group),
        x,
        given,
    ]


def inputs(rows, columns, device, seed=0):
    x = noise(rows, columns, seed=seed).to(device)
    return x, fp8comm.quantize(x + 1)


def test_one_graph_serves_casts_and_copies_of_any_shape(device):
    function = compiled(local_calls, dynamic=True)
    for shape in ((130, 260), (300, 400)):
        assert_all_same(function(*inputs(*shape, device)), local_calls(*inputs(*shape, device)))


@pytest.mark.ranks(2)
def test_one_graph_serves_collectives_of_any_shape(group, device):
    function = compiled(collective_calls, dynamic=True)
    for shape in ((6, 260), (10, 400)):
        actual = function(*inputs(*shape, device, group.rank()), group)
        assert_all_same(actual, collective_calls(*inputs(*shape, device, group.rank()), group))


def differentiable_calls(x, group):
    columns = x.shape[1]
    whole = fp8comm.all_gather(x, dim=1, sizes=[columns, columns], group=group)
    whole = fp8comm.all_gather(whole, "tile", dim=1, group=group)
    routed = fp8comm.all_to_all(whole * 2, "row", out_dtype=torch.float32, group=group)
    return fp8comm.reduce_scatter(routed, op="avg", group=group)


def result_and_gradient(function, x, group):
    x = x.detach().requires_grad_()
    result = function(x, group)
    result.backward(noise(*result.shape, dtype=result.dtype, seed=9).to(x.device))
    return result, x.grad


@pytest.mark.ranks(2)
def test_a_compiled_backward(group, device):
    function = compiled(differentiable_calls, dynamic=True)
    for shape in ((6, 260), (10, 400)):
        x = noise(*shape, seed=group.rank()).to(device)
        expected = result_and_gradient(differentiable_calls, x, group)
        assert_all_same(result_and_gradient(function, x, group), expected)


def tempting_calls(x, group):
    """An optimizer would drop the first, merge the next two, and recompute them for backward."""
    fp8comm.all_reduce(x.detach().clone(), group=group)
    first, second = (fp8comm.all_gather(x, STOCHASTIC, group=group) for _ in range(2))
    return first * second


def assert_nothing_is_saved(function, backend, group, device):
    """Each call takes the next draws, so equal bits show the same calls in the same order."""
    x, outcomes = noise(4, 256, seed=group.rank()).to(device), []
    for variant in (function, compiled(function, backend)):
        torch.manual_seed(0)
        with counted(group) as added:
            outcomes.append((result_and_gradient(variant, x, group), added))
    assert_all_same(outcomes[1][0], outcomes[0][0])
    assert outcomes[1][1] == outcomes[0][1]


def thrifty_backend():
    """Partitions as Inductor does, with common subexpressions merged."""
    from functorch.compile import nop

    return aot_autograd(fw_compiler=nop, partition_fn=min_cut_rematerialization_partition)


@pytest.mark.ranks(2)
def test_no_collective_is_dropped_merged_or_recomputed(group):
    assert_nothing_is_saved(tempting_calls, thrifty_backend(), group, "cpu")


@pytest.mark.ranks(2)
def test_no_collective_is_recomputed_to_meet_a_memory_budget(group):
    def block(x, group):
        product = tempting_calls(x, group)
        # Without a matmul to weigh, PyTorch recomputes all, and fails on any ordered operator.
        return (product @ product.t()).sin()

    with torch._functorch.config.patch(activation_memory_budget=0.01):
        assert_nothing_is_saved(block, thrifty_backend(), group, "cpu")


@pytest.mark.ranks(2)
def test_a_compiled_checkpoint(group):
    def block(x, group):
        return fp8comm.all_gather(x * 2, group=group).square()

    def checkpointed(x, group):
        return checkpoint(block, x, group, use_reentrant=False)

    x = noise(4, 256, seed=group.rank())
    actual = result_and_gradient(compiled(checkpointed, thrifty_backend()), x, group)
    assert_all_same(actual, result_and_gradient(block, x, group))


def test_stochastic_casts_are_not_merged():
    def twice(x, weight):
        return [fp8comm.quantize(x, STOCHASTIC).dequantize() * weight for _ in range(2)]

    weight = torch.ones((), requires_grad=True)
    assert not torch.equal(*compiled(twice, thrifty_backend())(noise(4, 256), weight))


@pytest.mark.ranks(2)
def test_inductor(group, device):
    """The ranks' graphs differ, so that a scheduler would give each another order."""

    def calls(x, given, group):
        return local_calls(x, given) + collective_calls(x, given, group)

    # A cached graph would hide what this version of fp8comm makes of it.
    with inductor_config.patch(compile_threads=1, fx_graph_cache=False):
        actual = compiled(calls, "inductor")(*inputs(6, 260, device, group.rank()), group)
        assert_all_same(actual, calls(*inputs(6, 260, device, group.rank()), group))
        assert_nothing_is_saved(tempting_calls, "inductor", group, device)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("ours_first", [False, True])
def test_inductor_keeps_the_order_against_pytorchs_collectives(group, ours_first):
    """Left to itself it runs the larger branch first, which may differ among ranks."""

    def ours(x):
        return fp8comm.all_gather(x, group=group)

    def theirs(x):
        return functional.all_reduce(x, "sum", group)

    def both(small, large):
        first, second = (ours, theirs) if ours_first else (theirs, ours)
        return first(small @ small.T), second((large @ large.T)[:4, :4] @ small[:4])

    with inductor_config.patch(compile_threads=1, fx_graph_cache=False):
        _, [code] = run_and_get_code(compiled(both, "inductor"), noise(32, 32), noise(256, 8))
    places = [code.rindex(f"torch.ops.{name}") for name in ("fp8comm", "_c10d_functional.all_r")]
    assert (places[0] < places[1]) == ours_first


@pytest.mark.ranks(4)
def test_sizes_may_come_from_data_and_the_group_may_be_left_out(group):
    def route(x, counts):
        sizes = counts.tolist()
        return fp8comm.all_to_all(
            x, input_split_sizes=sizes, output_split_sizes=sizes, async_op=True
        )

    function = compiled(route)
    for shift in (0, 1):
        counts = torch.tensor([(dist.get_rank() + r + shift) % 4 for r in range(4)])
        x = noise(6, 130, seed=group.rank())
        result, work = function(x, counts)
        assert (work.wait(), work.is_completed()) == (True, True)
        assert_same(result, route(x, counts)[0])


class Recorder(TorchDispatchMode):
    """Keeps the arguments of one call of each operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "fp8comm":
            self.calls.setdefault(operator, tree_map_only(torch.Tensor, torch.clone, arguments))
        return operator(*arguments, **keywords or {})


@pytest.mark.ranks(2)
def test_opcheck(group):
    x, given = inputs(6, 260, "cpu", group.rank())
    with Recorder() as recorder:
        local_calls(x, given)
        collective_calls(x, given, group)
        fp8comm.quantize(x, STOCHASTIC)
    assert len(recorder.calls) == 13
    for operator, arguments in recorder.calls.items():
        checks = ["test_faketensor", "test_autograd_registration"]
        # This check compares inputs with allclose, which PyTorch lacks for FP8.
        if operator.__name__.split(".")[0] in (
            "quantize",
            "all_gather",
            "reduce_scatter",
            "all_reduce",
        ):
            checks.append("test_schema")
        if operator.__name__.split(".")[0] in ("all_gather", "reduce_scatter"):
            arguments[0].requires_grad_()
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(operator, arguments, test_utils=checks)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_traced_scales_have_the_shape_of_real_ones(scaling):
    vectors = [] if scaling == "tile" else [(), (0,), (129,)]
    for shape in [*vectors, (3, 0), (0, 3), (128, 256), (2, 129, 257)]:
        with FakeTensorMode():
            fake = fp8comm.quantize(torch.empty(shape), scaling).scale
        real = fp8comm.quantize(torch.ones(shape), scaling).scale
        assert (fake.shape, fake.dtype) == (real.shape, real.dtype)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (functools.partial(fp8comm.quantize, recipe="blocks"), "tensor, row, block, tile, mx"),
        (lambda x: fp8comm.quantize(x[0], "tile"), "two dimensions"),
        (lambda x: fp8comm.quantize(x.int()), "dtype of x is torch.int32"),
        (lambda x: fp8comm.cat([x, x], 2), "dim is 2, but item 0 has 2 dimensions"),
        (lambda x: fp8comm.cat([x, x.t()]), "cat.*1"),
    ],
)
def test_a_compiled_call_names_its_bad_argument(function, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        compiled(function)(pattern(2, 3))
