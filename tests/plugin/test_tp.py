"""PrepareFp8Input, beside PyTorch's PrepareModuleInput and torchao's PrepareFloat8ModuleInput."""

import functools
import importlib.util
import inspect
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8comm
from fp8comm import Recipe
from fp8comm.tp import PrepareFp8Input
from reference import over_the_wire
from samples import E4M3, E5M2, assert_all_same, assert_same, counted, fallbacks, noise

NEEDS_TORCHAO = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
SEQUENCE = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}


class Projections(nn.Module):
    """Three consumers of one input, which it keeps."""

    def __init__(self, width=16):
        super().__init__()
        for seed, name in enumerate("qkv"):
            self.add_module(name, nn.Linear(width, 96, bias=False))
            self.get_submodule(name).weight = nn.Parameter(noise(96, width, seed=seed))

    def forward(self, x):
        if not torch.compiler.is_compiling():
            self.seen = x.to_local()
        return torch.stack([self.q(x), self.k(x), self.v(x)])


class Echo(nn.Module):
    def forward(self, *inputs, **keywords):
        return *inputs, *keywords.values()


def mesh_of(group, device):
    return DeviceMesh.from_group(group, device)


def to_float8(model, names, **config):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = not model.q.weight.is_cuda or torch.cuda.get_device_capability() < (8, 9)
    config = Float8LinearConfig(emulate=emulate, **config)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, n: n in names
    )


def build(mesh, style, float8="", width=16):
    model = Projections(width).to(mesh.device_type)
    plan = dict.fromkeys("qkv", ColwiseParallel())
    if float8:
        from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel

        to_float8(model, float8)
        plan |= dict.fromkeys(float8, Float8ColwiseParallel())
    parallelize_module(model, mesh, plan, src_data_rank=None)
    return parallelize_module(model, mesh, style)


def sharded(whole, mesh, dim=1):
    whole = DTensor.from_local(whole.to(mesh.device_type), mesh, [Replicate()])
    return whole.redistribute(placements=[Shard(dim)])


def step(model, x, call=None):
    """The output, the input's gradient and those of the weights."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    output = (call or model)(x)
    output.backward(noise(*output.shape, seed=7 + torch.distributed.get_rank()).to(output.device))
    gradients = [x.grad, *(p.grad for p in model.parameters())]
    return [output.detach(), *(g.to_local() if isinstance(g, DTensor) else g for g in gradients)]


class Traffic(TorchDispatchMode):
    """The names of fp8comm's operators and of PyTorch's collectives, as they run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented
        name = operator.name()
        if name.startswith(("fp8comm", "_c10d_functional::all", "_c10d_functional::reduce")):
            self.names.append(name)
        return operator(*arguments, **keywords or {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("recipe", "collectives"), [("block", 1), ("tensor", 2)])
def test_three_linears_share_one_cast_and_one_gather(group, device, recipe, collectives):
    mesh, rank = mesh_of(group, device), group.rank()
    whole = torch.tensor([1.0] * 4 + [4.0] * 4).bfloat16()[None, :, None].repeat(2, 1, 16)
    x = whole.chunk(2, 1)[rank].to(device)
    model = build(mesh, PrepareFp8Input(**SEQUENCE, recipe=recipe))
    with counted(group) as added, Traffic() as traffic:
        results = step(model, x)
    assert_all_same(results, step(build(mesh, PrepareModuleInput(**SEQUENCE)), x))
    assert_same(model.seen.detach(), whole)
    assert traffic.names == ["fp8comm::all_gather", "_c10d_functional::reduce_scatter_tensor"]
    assert added["collectives"] == collectives

    # PyTorch is no oracle for itself, so here is the sum over three linears and two ranks.
    weights = torch.stack([linear.weight.detach() for linear in Projections().children()]).float()
    expected = sum(
        torch.einsum(
            "nbso,noi->bsi", noise(3, 2, 8, 48, seed=7 + r).float(), weights.chunk(2, 1)[r]
        )
        for r in range(2)
    ).chunk(2, 1)[rank]
    assert (results[1].cpu() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 7])
@pytest.mark.parametrize("recipe", [Recipe("tensor", E5M2), Recipe("mx")], ids=["e5m2", "mx"])
def test_linears_get_the_whole_rounded_once(group, device, recipe, length):
    mesh, whole = mesh_of(group, device), noise(2, length, 16)
    ours = step(build(mesh, PrepareFp8Input(**SEQUENCE, recipe=recipe)), sharded(whole, mesh))
    rounded = sharded(over_the_wire(whole, recipe, whole.dtype), mesh)
    # PyTorch's own gather of uneven shards is not contiguous, which its linears refuse.
    plain = build(mesh, PrepareModuleInput(**SEQUENCE))
    plain.register_forward_pre_hook(
        lambda _, xs: xs[0].clone(memory_format=torch.contiguous_format)
    )
    assert_all_same(ours, step(plain, rounded))


@pytest.mark.ranks(2)
def test_only_gathers_of_floats_are_rounded(group, device):
    mesh, whole = mesh_of(group, device), noise(4, 6)
    part, numbers = whole.chunk(2)[group.rank()].to(device), torch.arange(2, device=device)
    style = PrepareFp8Input(
        input_layouts=(None, Replicate(), Shard(0), Partial()),
        desired_input_layouts=(None, Replicate(), Replicate(), Replicate()),
        input_kwarg_layouts={"x": Shard(0)},
        desired_input_kwarg_layouts={"x": Replicate()},
        use_local_output=True,
    )
    model = parallelize_module(Echo(), mesh, style)
    before = fp8comm.stats(group)["fallbacks"]
    # Its collective is still in flight, as a parallel layer leaves its output.
    pending = DTensor.from_local(whole.to(device) / 2, mesh, [Partial()])
    pending = pending.redistribute(placements=[Shard(0)], async_op=True).to_local()
    text, *results = model("text", part, numbers, whole.to(device), x=pending)
    after = fp8comm.stats(group)["fallbacks"]
    rounded = over_the_wire(whole, Recipe("block", "e2m5"), whole.dtype)
    assert text == "text"
    assert [result.tolist() for result in results] == [
        expected.tolist() for expected in (part, numbers.repeat(2), whole * 2, rounded)
    ]
    assert [after[key] - before.get(key, 0) for key in ("dtype", "not_a_gather")] == [1, 1]
    with pytest.raises(TypeError, match="PrepareFp8Input: an input with a layout is a str"):
        model("text", "text", numbers, whole)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("widths", "dtype"), [((16, 96), "e2m5"), ((16, 2**14, 16), "e2m5"), ((16, 2**14), "e4m3")]
)
def test_by_default_only_a_heads_input_is_e4m3(group, device, widths, dtype):
    mesh, whole, seen = mesh_of(group, device), noise(1, 4, 16), []
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths))).to(device, whole.dtype)
    model[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    style = PrepareFp8Input(**SEQUENCE, use_local_output=True)
    parallelize_module(model, mesh, style)(sharded(whole, mesh))
    assert_same(seen[0], over_the_wire(whole, Recipe("block", dtype), whole.dtype))


@NEEDS_TORCHAO
@pytest.mark.ranks(2)
def test_float8_linears_have_torchaos_bits(group, device):
    from torchao.float8.float8_tensor_parallel import PrepareFloat8ModuleInput

    mesh = mesh_of(group, device)
    ours = build(mesh, PrepareFp8Input(**SEQUENCE), "qkv")
    theirs = build(mesh, PrepareFloat8ModuleInput(**SEQUENCE), "qkv")
    # The inverse of the first one's inverse scale is not its scale.
    scale = torch.tensor(448.0) / torch.arange(1, 200)
    largest = int((1 / (1 / scale) != scale).nonzero()[0]) + 1
    clamped = (noise(2, 8, 16) * largest).clamp(-largest, largest)
    for whole in (clamped, noise(2, 16, 16), torch.zeros(2, 8, 16).bfloat16()):
        x = sharded(whole, mesh)
        with Traffic() as traffic:
            results = step(ours, x)
        assert_all_same(results, step(theirs, x))
        assert_same(ours.seen._data, theirs.seen._data)
        assert_same(ours.seen._scale, theirs.seen._scale)
        moves = [name for name in traffic.names if "all_reduce" not in name]
        assert moves == [
            "fp8comm::all_gather_for_torchao",
            "_c10d_functional::reduce_scatter_tensor",
        ]


@NEEDS_TORCHAO
@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [2, 7])
def test_float8_and_ordinary_linears_together(group, device, length):
    mesh, whole = mesh_of(group, device), noise(16, length, 16)
    x = sharded(whole, mesh)
    mixed, plain, float8 = (
        step(build(mesh, PrepareFp8Input(**SEQUENCE, recipe="tensor"), names), x)
        for names in ("k", "", "qkv")
    )
    for i, expected in enumerate([plain, float8, plain]):
        assert_same(mixed[0][i], expected[0][i])
        assert_same(mixed[2 + i], expected[2 + i])
    assert (mixed[1] - plain[1]).float().norm() <= 0.1 * plain[1].float().norm()


@NEEDS_TORCHAO
@pytest.mark.ranks(3)
def test_ranks_without_a_token_get_the_scale_too(group, device):
    mesh, whole = mesh_of(group, device), noise(16, 1, 16)
    model = build(mesh, PrepareFp8Input(**SEQUENCE), "qkv")
    with torch.no_grad():
        model(sharded(whole, mesh))
    assert_same(model.seen._scale, torch.tensor(448.0) / whole.float().abs().max())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("float8", ["", pytest.param("k", marks=NEEDS_TORCHAO)])
def test_by_default_a_large_token_affects_no_other(group, device, float8, length):
    mesh, whole = mesh_of(group, device), noise(16, length, 16)
    padded = whole.clone()
    padded[0, -1] = 1e6
    model = build(mesh, PrepareFp8Input(**SEQUENCE), float8)
    with fallbacks(group) as added:
        clean, beside = (step(model, sharded(x, mesh))[0] for x in (whole, padded))
    all_float8 = float8 and step(
        build(mesh, PrepareFp8Input(**SEQUENCE), "qkv"), sharded(padded, mesh)
    )
    for i in (0, 2):
        assert_same(beside[i, 1:], clean[i, 1:])
        assert_same(beside[i, 0, :-1], clean[i, 0, :-1])
    assert added == ({"mixed_linears": 2} if float8 else {})
    if float8:
        assert_same(beside[1], all_float8[0][1])


@NEEDS_TORCHAO
@pytest.mark.ranks(2)
def test_linears_that_cannot_take_the_input_leave_it_in_fp8(group):
    mesh, holder = mesh_of(group, "cpu"), to_float8(Projections(), "qkv")
    holder.down, holder.out = nn.Linear(96, 16), nn.Linear(16, 16)
    holder.forward = lambda x: x
    parallelize_module(holder, mesh, {"out": RowwiseParallel()}, src_data_rank=None)
    parallelize_module(holder, mesh, PrepareFp8Input(**SEQUENCE))
    assert holder(noise(2, 4, 16)).to_local()._data.dtype == E4M3


@NEEDS_TORCHAO
@pytest.mark.ranks(2)
def test_the_matmul_config(group):
    from torchao.float8 import CastConfig, ScalingGranularity

    mesh = mesh_of(group, "cpu")
    differing = to_float8(to_float8(Projections(), "q"), "k", pad_inner_dim=True)
    by_row = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)
    for model, arguments, message in [
        (differing, {}, "'q' and 'k' differ in their matmul config"),
        (differing, {"fwd_config_submodule_fqn": "v"}, "'v', a Linear; it takes the name"),
        (differing, {"fwd_config_submodule_fqn": "o"}, "is 'o', but .* no attribute"),
        (differing, {"fwd_config_submodule_fqn": "q", "recipe": "block"}, "takes 'tensor'"),
        (differing.q, {"recipe": Recipe("tensor", stochastic=True)}, "rounded to nearest"),
        (to_float8(Projections(), "q", cast_config_input=by_row), {}, "'q' does not cast"),
    ]:
        with pytest.raises(ValueError, match=f"PrepareFp8Input: .*{message}"):
            parallelize_module(model, mesh, PrepareFp8Input(**SEQUENCE, **arguments))
        assert not any(module._forward_pre_hooks for module in model.modules())

    # One style serves both, and each keeps its own config.
    recipe = Recipe("tensor", E5M2, pow2=True)
    style = PrepareFp8Input(**SEQUENCE, recipe=recipe, fwd_config_submodule_fqn="chosen")
    holders = [Echo(), Echo()]
    for holder, linear in zip(holders, (differing.q, differing.k), strict=True):
        holder.chosen, holder.others = linear, differing
        parallelize_module(holder, mesh, style)
    for holder, whole in zip(holders, (noise(2, 4, 16), noise(2, 6, 16)), strict=True):
        seen = holder(sharded(whole, mesh))[0].to_local()
        assert seen._linear_mm_config == holder.chosen.linear_mm_config
        assert_same(seen._data.float() / seen._scale, over_the_wire(whole, recipe))
    assert holders[0](noise(2, 0, 16))[0].shape == (2, 0, 16)


@NEEDS_TORCHAO
@pytest.mark.ranks(2)
def test_training_that_would_multiply_two_e5m2_matrices_is_refused(group):
    from torchao.float8 import CastConfig, Float8LinearConfig, convert_to_float8_training

    def holder(**config):
        module = Echo()
        module.q = nn.Linear(16, 16)
        convert_to_float8_training(module, config=Float8LinearConfig(**config))
        style = PrepareFp8Input(**SEQUENCE, recipe=Recipe("tensor", E5M2))
        return parallelize_module(module, mesh_of(group, "cpu"), style)

    x, default = noise(2, 4, 16), holder()
    with pytest.raises(ValueError, match="so is the grad_output of Float8Linear 'q'"):
        default(x)
    with torch.no_grad():
        allowed = [default(x)]
    allowed.append(default.requires_grad_(False)(x))
    allowed.append(holder(cast_config_grad_output=CastConfig(target_dtype=E4M3))(x))
    assert [whole.to_local()._data.dtype for (whole,) in allowed] == [E5M2] * 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("float8", "recipe"),
    [("", None), *(pytest.param("qk", recipe, marks=NEEDS_TORCHAO) for recipe in (None, "tensor"))],
)
def test_compiled_in_a_checkpoint(group, float8, recipe):
    mesh = mesh_of(group, "cpu")
    model = build(mesh, PrepareFp8Input(**SEQUENCE, recipe=recipe), float8)
    x = noise(2, 8, 16, seed=group.rank())
    torch._dynamo.reset()
    call = functools.partial(checkpoint, model, use_reentrant=False)
    compiled = torch.compile(lambda x: call(x), fullgraph=True, backend="aot_eager")
    expected = step(model, x)
    assert_all_same(step(model, x, call), expected)
    assert_all_same(step(model, x, compiled), expected)


@pytest.mark.ranks(2)
def test_a_checkpoint_recomputes_a_stochastic_gather(group, device):
    style = PrepareFp8Input(**SEQUENCE, recipe=Recipe(stochastic=True))
    model, x = build(mesh_of(group, device), style), noise(2, 8, 16, seed=group.rank()).to(device)
    torch.manual_seed(group.rank())
    expected = step(model, x)
    torch.manual_seed(group.rank())
    assert_all_same(step(model, x, lambda x: checkpoint(model, x, use_reentrant=False)), expected)


def test_the_arguments():
    inherited = inspect.signature(PrepareModuleInput).parameters
    ours = inspect.signature(PrepareFp8Input).parameters
    assert {name: p.default for name, p in ours.items()} == {
        name: p.default for name, p in inherited.items()
    } | {"recipe": None, "fwd_config_submodule_fqn": None}
    with pytest.raises(TypeError, match="PrepareFp8Input: recipe is 8"):
        PrepareFp8Input(recipe=8)
    with pytest.raises(TypeError, match="fwd_config_submodule_fqn is 0"):
        PrepareFp8Input(fwd_config_submodule_fqn=0)
