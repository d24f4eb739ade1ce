"""Float8Linear under fsdp.enable, beside torchao's own FP8 all-gather."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module

import fp8comm
import oracle
from fp8comm.fsdp import enable
from fsdp_models import grid, initialized, line
from fsdp_pair import BF16, FP32
from reference import over_the_wire
from samples import E4M3, E5M2, assert_all_same, assert_same, noise

pytest.importorskip("torchao")

from torchao.float8 import (
    CastConfig,
    Float8LinearConfig,
    ScalingGranularity,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel
from torchao.float8.float8_training_tensor import Float8TrainingTensor
from torchao.float8.float8_utils import amax_to_scale

TENSOR = fp8comm.Recipe("tensor")
BY_ROW = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)


def plain():
    # The last activation puts FSDP2's backward hook ahead of those that read the weights.
    layers = nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64, bias=False), nn.Tanh()
    return initialized(nn.Sequential(*layers))


def build(mesh, policy=BF16, *, subclass=False, tp=None, model=None, reshard=True, **config):
    device = mesh.device_type
    emulate = device == "cpu" or torch.cuda.get_device_capability() < (8, 9)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=subclass, emulate=emulate, **config)
    model = convert_to_float8_training((model or plain()).to(device), config=config)
    if tp is not None:
        parallelize_module(model, tp, {"0": Float8ColwiseParallel(), "2": Float8RowwiseParallel()})
    return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def parts(weight):
    weight = local(weight)
    assert isinstance(weight, Float8TrainingTensor)
    return [weight._data.clone(), weight._scale.clone()]


def gathered(model):
    """The first weight: its codes and scale, or its values."""
    model.unshard()
    weight = model[0].weight
    seen = parts(weight) if isinstance(weight, Float8TrainingTensor) else weight.detach().clone()
    model.reshard()
    return seen


def batch(mesh, step=0):
    x = noise(32, 64, dtype=torch.float32, seed=10 * step + mesh.get_local_rank())
    return x.to(mesh.device_type).requires_grad_()


def train(model, mesh, precompute=False, watch=True):
    """All that two steps show: codes and scales in both passes, outputs, gradients and shards."""
    seen, optimizer = [], torch.optim.SGD(model.parameters(), lr=2**-4, foreach=False)

    def note(module, arguments, output):
        weight = module.weight
        seen.extend(parts(weight))
        output.register_hook(lambda _: seen.extend(parts(weight)))

    hooks = [model[index].register_forward_hook(note, prepend=True) for index in (0, 2) if watch]
    for step in range(2):
        if precompute:
            precompute_float8_dynamic_scale_for_fsdp(model)
        x = batch(mesh, step)
        output = model(x)
        output.float().square().mean().backward()
        seen += [output.detach().clone(), x.grad]
        optimizer.step()
        optimizer.zero_grad()
    for hook in hooks:
        hook.remove()
    return seen + [getattr(local(p), "_tensor", local(p)).detach() for p in model.parameters()]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("subclass", [False, True], ids=["plain", "subclass"])
@pytest.mark.parametrize("policy", [BF16, FP32], ids=["bf16", "fp32"])
def test_training_has_torchaos_bits(group, device, subclass, policy):
    mesh = line(group, device)
    ours = build(mesh, policy, subclass=subclass)
    enable(ours, weights="tensor", grads=None)
    assert_all_same(train(ours, mesh), train(build(mesh, policy, subclass=True), mesh))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("subclass", [False, True], ids=["plain", "subclass"])
def test_tensor_parallelism_has_torchaos_bits(group, device, subclass):
    mesh, tp = grid(device, 2, 2)["outer"], grid(device, 2, 2)["inner"]
    ours = build(mesh, subclass=subclass, tp=tp)
    enable(ours, weights="tensor", grads=None)
    # Only torchao's precomputed scales span the tensor-parallel mesh.
    theirs = train(build(mesh, subclass=True, tp=tp), mesh, precompute=True)
    assert_all_same(train(ours, mesh), theirs)


@pytest.mark.ranks(2)
def test_compiled(group, device):
    mesh, results = line(group, device), []
    for compiled in (False, True):
        model = build(mesh)
        enable(model, weights="tensor")
        if compiled:
            model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
        results.append(train(model, mesh, watch=False))
    torch.compiler.reset()
    assert_all_same(*results)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("subclass", [False, True], ids=["plain", "subclass"])
@pytest.mark.parametrize(("dtype", "pow2"), [(E4M3, False), (E5M2, True)], ids=str)
def test_uneven_shards_at_every_magnitude(group, device, subclass, dtype, pow2):
    cast = CastConfig(target_dtype=dtype)
    model = build(line(group, device), subclass=subclass, cast_config_weight=cast)
    enable(model, weights=fp8comm.Recipe("tensor", dtype, pow2))
    whole, results = plain()[0].weight.detach(), []
    for factor in (1, 3, 2.0**-50, 0):
        with torch.no_grad():
            local(model[0].weight).mul_(factor)
        whole = whole * factor
        results.append((gathered(model), whole))
    for (codes, scale), whole in results:
        assert_same(codes, oracle.quantize(whole, "tensor", dtype, pow2)[0])
        assert_same(scale, amax_to_scale(whole.abs().max(), dtype, pow2))


@pytest.mark.ranks(2)
def test_a_precomputed_scale_is_never_used(group, device):
    model = build(line(group, device), subclass=True)
    enable(model, weights="tensor")
    precompute_float8_dynamic_scale_for_fsdp(model)
    codes, scale = gathered(model)
    with torch.no_grad():
        local(model[0].weight).mul_(4)
    assert_all_same(gathered(model), [codes, scale / 4])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("subclass", [False, True], ids=["plain", "subclass"])
def test_switching(group, device, subclass):
    mesh, whole = line(group, device), plain()[0].weight.detach()
    model, seen = build(mesh, subclass=subclass), []
    for options in [
        {"weights": None},
        {"weights": "tensor"},
        {"weights": "block"},
        {"weights": "tensor"},
        {"weights": "tensor", "exempt": ["0.weight"]},
        {"weights": None},
    ]:
        enable(model, **options)
        model(batch(mesh)).sum().backward()
        seen.append(gathered(model))
    stock, direct, block, again, exempt, back = seen
    assert_same(direct[0], oracle.quantize(whole, "tensor", E4M3, False)[0])
    assert_all_same(again, direct)
    assert_same(block, over_the_wire(whole, fp8comm.Recipe(), torch.bfloat16))
    assert_same(exempt, whole.bfloat16())
    for theirs in (stock, back):
        assert_all_same(*((theirs, direct) if subclass else ([theirs], [whole.bfloat16()])))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("why", ["by row", "another dtype", "tied"])
def test_a_linear_that_would_cast_otherwise_gets_values(group, device, why):
    model, config = plain(), {}
    if why == "by row":
        config = {f"cast_config_{x}": BY_ROW for x in ("input", "weight", "grad_output")}
    elif why == "another dtype":
        config = {"cast_config_weight": CastConfig(target_dtype=E5M2)}
    else:
        model.append(nn.Embedding(128, 64))[-1].weight = model[0].weight
    model = build(line(group, device), model=model, **config)
    enable(model, weights="tensor", include=["*"])
    assert_same(gathered(model), over_the_wire(plain()[0].weight.detach(), TENSOR, torch.bfloat16))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_auto_gives_each_linear_what_it_needs(group, device, dim):
    """Along dimension 1, shards cut the plain linear's blocks, so both kinds share a table."""
    model = plain().to(device)
    config = Float8LinearConfig(emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name == "0")
    placement = lambda p: Shard(min(dim, p.dim() - 1))  # noqa: E731
    fully_shard(model, mesh=line(group, device), mp_policy=BF16, shard_placement_fn=placement)
    enable(model)
    codes, scale = gathered(model)
    model.unshard()
    first, second = (plain()[index].weight.detach() for index in (0, 2))
    assert_same(codes, oracle.quantize(first, "tensor")[0])
    assert_same(scale, amax_to_scale(first.abs().max(), E4M3))
    decoded = over_the_wire(second, fp8comm.Recipe("block", "e2m5"), torch.bfloat16)
    assert_same(model[2].weight.detach(), decoded)


@pytest.mark.ranks(4)
def test_an_integer_reshard_after_forward(group, device):
    mesh = line(group, device)
    with pytest.raises(ValueError, match=r"0\.weight is of torchao's .*reshard_after_forward"):
        enable(build(mesh, subclass=True, reshard=2), weights="tensor")
    model = build(mesh, reshard=2)
    enable(model, weights="tensor")
    model(batch(mesh)).sum().backward()
    assert_same(gathered(model), over_the_wire(plain()[0].weight.detach(), TENSOR, torch.bfloat16))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("before", "after"), [("tensor", None), (None, "tensor")])
def test_switching_does_not_lose_an_accumulated_gradient(group, before, after):
    mesh = line(group, "cpu")
    model = build(mesh)
    enable(model, weights=before)
    model.set_requires_gradient_sync(False)
    model(batch(mesh)).sum().backward()
    with pytest.raises(RuntimeError, match=r"0\.weight has an accumulated gradient"):
        enable(model, weights=after)
    model.set_requires_gradient_sync(True)
    model(batch(mesh)).sum().backward()
    enable(model, weights=after)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("before", "after"), [("tensor", None), (None, "tensor")])
def test_a_backward_across_a_switch_reads_no_freed_weight(group, before, after):
    mesh = line(group, "cpu")
    model = build(mesh)
    enable(model, weights=before)
    loss = model(batch(mesh)).sum()
    enable(model, weights=after)
    with pytest.raises(RuntimeError, match=r"modified by an inplace|storage of size 0"):
        loss.backward()


@pytest.mark.ranks(1)
def test_a_cast_of_the_masters_does_not_lose_an_accumulated_gradient(group):
    """The unsharded dtype stays the same, but an FP8 weight is made anew."""
    mesh = line(group, "cpu")
    model = build(mesh)
    enable(model, weights="tensor")
    model.set_requires_gradient_sync(False)
    model(batch(mesh)).sum().backward()
    model.bfloat16()
    with pytest.raises(RuntimeError, match=r"0\.weight has an accumulated gradient"):
        model(batch(mesh))


# Up to 2.14, FSDP2's own first gather fails in inference mode on one rank.
@pytest.mark.ranks(2)
def test_exact_evaluation_in_inference_mode_between_steps(group):
    mesh = line(group, "cpu")
    ours, usual = build(mesh), build(mesh)
    for model in (ours, usual):
        enable(model, weights="tensor")
        train(model, mesh, watch=False)
    enable(ours, weights=None)
    with torch.inference_mode():
        ours(batch(mesh))
    enable(ours, weights="tensor")
    assert_all_same(train(ours, mesh), train(usual, mesh))
