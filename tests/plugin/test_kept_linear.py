"""nn.Linear under keep_fp8."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8comm
import llama
from fp8comm import _C
from fsdp_models import grid, initialized, line
from fsdp_pair import BF16, FP16, FP32
from kept_reference import Gated, assert_near, error, kept, require_blockwise, step, three_products
from samples import assert_all_same, fallbacks, noise


@pytest.fixture(autouse=True)
def _blockwise(device):
    require_blockwise(device)


def layer(inputs=384, outputs=256, bias=False):
    return nn.Sequential(nn.Linear(inputs, outputs, bias))


def pair(device, *tokens, inputs=384, outputs=256, dtype=torch.bfloat16):
    """An input, and a gradient for the output."""
    x, gradient = noise(*tokens, inputs, dtype=dtype), noise(*tokens, outputs, dtype=dtype, seed=1)
    return x.to(device), gradient.to(device)


def square(device, *tokens):
    return pair(device, *tokens, inputs=128, outputs=128)


@contextlib.contextmanager
def casts_of_inputs():
    """Counts those that layers may share."""
    with mock.patch.object(_C, "SharedCast", wraps=_C.SharedCast) as cast:
        yield cast


def master(model):
    return model[0].weight.full_tensor()


@pytest.mark.ranks(1, 3)
def test_the_three_matmuls_follow_the_recipe_at_any_token_count(group, device):
    model = kept(layer(), group, device)
    for tokens in [(1,), (2, 3, 5), (128,), (2, 150)]:
        x, gradient = pair(device, *tokens)
        with fallbacks(group) as added:
            found = step(model, x, gradient)
        for actual, expected in zip(found, three_products(x, master(model), gradient), strict=True):
            assert_near(actual, expected)
        assert not added
        # The next step must not see this one's scales.
        model[0].weight.detach().mul_(-3)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("shape", [(128, 128), (512, 640), (640, 512)], ids=str)
@pytest.mark.parametrize("policy", [BF16, FP16, FP32], ids=["bf16", "fp16", "fp32"])
def test_shapes_dtypes_and_bias(group, device, shape, policy):
    model, dtype = kept(layer(*shape, bias=True), group, device, policy), policy.param_dtype
    x, gradient = pair(device, 130, inputs=shape[0], outputs=shape[1], dtype=dtype or torch.float32)
    model[0].bias.detach().mul_(50)
    output, of_x, of_weight = three_products(x, master(model), gradient)
    expected = output + model[0].bias.full_tensor().cpu(), of_x, of_weight, gradient.double().sum(0)
    found = step(model, x, gradient)
    assert found[0].dtype == found[1].dtype == x.dtype
    for actual, value in zip(found, expected, strict=True):
        assert_near(actual, value)


@pytest.mark.ranks(1)
def test_autocast(group, device):
    model = kept(layer(), group, device, FP32)
    x, gradient = pair(device, 40, dtype=torch.float32)
    found = step(model, x, gradient.bfloat16(), torch.autocast(device, torch.bfloat16)(model))
    assert found[0].dtype == torch.bfloat16
    expected = three_products(x, master(model), gradient.bfloat16())
    for actual, value in zip(found, expected, strict=True):
        assert_near(actual, value)


@pytest.mark.ranks(1)
def test_no_tokens(group, device):
    output, of_x, of_weight = step(kept(layer(), group, device), *pair(device, 2, 0))
    assert (output.shape, of_x.shape) == ((2, 0, 256), (2, 0, 384))
    assert not of_weight.any()


@pytest.mark.ranks(1)
def test_nan_and_inf_reach_only_what_they_would_in_bf16(group, device):
    x, gradient = pair(device, 20)
    x[3, 5], gradient[7, 9] = torch.nan, torch.inf
    output, of_x, of_weight = (
        ~t.isfinite() for t in step(kept(layer(), group, device), x, gradient)
    )
    assert (output[3].sum(), output.sum()) == (256, 256)
    assert (of_x[7].sum(), of_x.sum()) == (384, 384)
    assert (of_weight[9].sum(), of_weight[:, 5].sum(), of_weight.sum()) == (384, 256, 639)


@pytest.mark.ranks(2)
def test_frozen_weights_and_passes_without_gradients(group, device):
    model = kept(layer().requires_grad_(False), group, device)
    x, gradient = pair(device, 40)
    with torch.inference_mode():
        inferred = model(x.clone())
    output, of_x = step(model, x, gradient)
    assert_all_same([inferred], [output])
    assert_near(of_x, three_products(x, master(model), gradient)[1])


@pytest.mark.ranks(1)
def test_the_output_can_be_written_in_place(group, device):
    x, gradient = pair(device, 2, 20)
    writing, copying = (
        kept(layer().append(nn.ReLU(flag)), group, device) for flag in (True, False)
    )
    assert_all_same(step(writing, x, gradient), step(copying, x, gradient))


@pytest.mark.ranks(1)
def test_a_shared_input_is_cast_once_and_saved_in_fp8(group, device):
    model, saved = kept(Gated(), group, device), []
    x = square(device, 384)[0].requires_grad_()
    with (
        casts_of_inputs() as cast,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        model(x)
    assert cast.call_count == 2
    of_input = [t for t in saved if t.numel() == x.numel()]
    assert [t.dtype for t in of_input] == [torch.float8_e4m3fn] * 2
    assert of_input[0] is of_input[1]


MODES = {"frozen": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mode", MODES)
def test_layers_that_do_not_train_share_a_cast_too(group, device, mode):
    model, x = kept(Gated(), group, device), square(device, 140)[0]
    expected = model(x).detach()
    model.requires_grad_(mode != "frozen")
    with MODES[mode](), casts_of_inputs() as cast:
        found = model(x.clone().requires_grad_(mode == "frozen"))
    assert [call.args[1] for call in cast.call_args_list] == [False, False]
    assert_all_same([found.detach()], [expected])


class Rewriting(Gated):
    """`change` takes the input after the first layer, and returns that of the second."""

    def forward(self, x):
        x = x.clone()
        return self.gate(x) * self.up(self.change(x))


def spoil_unseen(x):
    x.data[-1, 5] = 100
    return x


def spoil_a_copy(x):
    return spoil_unseen(x.clone())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mode", [*MODES, "trained", "autocast"])
def test_a_write_that_autograd_misses_reaches_the_next_layer(group, device, mode):
    model = kept(Rewriting(), group, device, FP32 if mode == "autocast" else BF16)
    model.requires_grad_(mode != "frozen").down.requires_grad_(False)
    x, gradient = pair(device, 140, inputs=128)
    results = []
    for model.change in (spoil_unseen, spoil_a_copy):
        if mode == "autocast":
            results.append(step(model, x.float(), gradient, torch.autocast(device, x.dtype)(model)))
        elif mode in ("trained", "frozen"):
            results.append(step(model, x, gradient))
        else:
            with MODES[mode]():
                results.append([model(x)])
    if mode == "trained":
        # As in PyTorch, the write reaches what the first layer saved for its weight's gradient.
        del results[0][2], results[1][2]
    assert_all_same(*results)


@pytest.mark.ranks(1)
def test_an_input_that_changes_is_cast_again(group, device):
    model, (x, gradient) = kept(Rewriting(), group, device), pair(device, 9, inputs=128)
    model.down.requires_grad_(False)
    results = []
    for model.change in (lambda x: x * 2, lambda x: x.mul_(2)):
        results.append(step(model, x, gradient))
    assert_all_same(*results)

    # A write through .data leaves the version as it was.
    model, x = kept(layer(), group, device), pair(device, 9)[0]
    model.set_reshard_after_forward(False)
    before = model(x)
    x.data.mul_(2)
    assert_all_same([model(x)], [before * 2])


class Checkpointed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.inner, self.options = Gated(), options

    def forward(self, x):
        return checkpoint(self.inner, x, **self.options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing_changes_no_bit(group, device, kind):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = [torch.ops.fp8comm.tile_linear.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)
    x, gradient = square(device, 2, 70)
    assert_all_same(
        step(kept(Checkpointed(**options), group, device), x, gradient),
        step(kept(Gated(), group, device), x, gradient),
    )


@pytest.mark.ranks(2)
def test_offloading_changes_no_bit(group, device):
    model, (x, gradient) = kept(Gated(), group, device), square(device, 300)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        offloaded = step(model, x, gradient)
    assert_all_same(offloaded, step(model, x, gradient))


@pytest.mark.ranks(2)
def test_an_exact_pass_between_forward_and_backward(group, device):
    model, (x, gradient) = kept(Gated(), group, device), square(device, 30)

    def with_reference(x, enables=False):
        output = model(x)
        with fp8comm.exact(model), torch.no_grad():
            model(x)
            if enables:
                fp8comm.fsdp.enable(model, grads=None, keep_fp8=True)
        return output

    assert_all_same(step(model, x, gradient, with_reference), step(model, x, gradient))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(model, x, gradient, functools.partial(with_reference, enables=True))


@pytest.mark.ranks(1)
def test_compiled(group, device):
    eager, compiled = (kept(Gated(bias=True), group, device) for _ in range(2))
    backend = "inductor" if device == "cuda" else "aot_eager_decomp_partition"
    compiled.forward = torch.compile(compiled.forward, backend=backend, fullgraph=True)
    # The second count makes the compiler treat it as dynamic.
    for tokens in (70, 150, 256):
        x, gradient = square(device, 2, tokens)
        with fallbacks(group) as added:
            found = step(compiled, x, gradient)
        assert "decoded_on_use" not in added
        # Fused operators round less often, which moves a few values to another code.
        for actual, expected in zip(found, step(eager, x, gradient), strict=True):
            assert error(actual, expected) < 0.03
    with torch.autograd.profiler.profile() as profile:
        step(compiled, x, gradient)
    assert [event.name for event in profile.function_events].count("fp8comm::cast_two_ways") == 2
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), fallbacks(group) as added:
            assert error(compiled(x), found[0]) < 0.03
        assert "decoded_on_use" not in added


@pytest.mark.ranks(4)
@pytest.mark.parametrize("variant", ["plain", "sequence", "compiled"])
def test_tensor_parallelism(group, device, variant):
    mesh, tokens = grid(device, 2, 2), {"input_layouts": Shard(0)} if variant == "sequence" else {}
    plan = {
        "gate": ColwiseParallel(**tokens),
        "up": ColwiseParallel(**tokens),
        "down": RowwiseParallel(output_layouts=tokens.get("input_layouts")),
    }
    model = parallelize_module(initialized(Gated(bias=True)).to(device), mesh["inner"], plan)
    if variant == "compiled":
        model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    fully_shard(model, mesh=mesh["outer"], reshard_after_forward=True)
    fp8comm.enable(model, grads=None, keep_fp8=True)
    x, gradient = (t.float() for t in square(device, 140))

    def own(tensor):
        return tensor.chunk(2)[mesh["inner"].get_local_rank()] if tokens else tensor

    with casts_of_inputs() as cast, fallbacks(None) as added:
        found = step(model, own(x), own(gradient))
    expected = step(kept(Gated(bias=True), group, device, FP32), x, gradient)
    expected[:2] = map(own, expected[:2])
    for actual, value in zip(found, expected, strict=True):
        assert_near(actual, value)
    assert "decoded_on_use" not in added
    assert variant != "plain" or cast.call_count == 2
    with fp8comm.exact(model):
        assert "forward" not in vars(model.up)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("offload", [OffloadPolicy(), CPUOffloadPolicy(False)], ids=["", "offload"])
def test_a_model_of_several_units_accumulates_stocks_gradients(group, device, offload):
    def gradients(keeps):
        torch.manual_seed(0)
        model = llama.Llama(llama.Shape(width=128, hidden=256, heads=2, kv_heads=2, depth=2), 24)
        model.to(device)
        for unit in (*model.blocks, model):
            fully_shard(unit, mesh=line(group, device), mp_policy=BF16, offload_policy=offload)
        if keeps:
            fp8comm.enable(model, keep_fp8=True)
        for last, tokens in enumerate(torch.randint(256, (2, 2, 3, 24))[group.rank()].to(device)):
            model.set_requires_gradient_sync(bool(last))
            F.cross_entropy(
                model(tokens).float().flatten(0, 1), tokens.roll(1).flatten()
            ).backward()
        return [p.grad.to_local() for p in model.parameters()]

    with fallbacks(group) as added:
        errors = list(map(error, gradients(True), gradients(False)))
    assert 0.02 < max(errors) < 0.15
    assert "decoded_on_use" not in added


@pytest.mark.ranks(2)
def test_exact_and_enabling_again_give_the_wide_weights_back(group, device):
    model, (x, gradient) = kept(Gated(), group, device), square(device, 30)
    stock = fully_shard(initialized(Gated()).to(device), mesh=line(group, device), mp_policy=BF16)
    before, wide = step(model, x, gradient), step(stock, x, gradient)
    with fp8comm.exact(model):
        inside = step(model, x, gradient)
    after = step(model, x, gradient)
    fp8comm.fsdp.enable(model, weights=None, grads=None)
    assert_all_same(inside + after + step(model, x, gradient), wide + before + wide)
    assert error(before[0], wide[0]) > 0.01


@pytest.mark.ranks(1)
def test_a_second_derivative_and_wrong_inputs_are_refused(group, device):
    model = kept(layer(), group, device, FP32)
    x = pair(device, 4)[0].float().requires_grad_()
    model.unshard()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model[0](x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model[0](x[:, :128])
    with pytest.raises(RuntimeError, match="same dtype"):
        model[0](x.bfloat16())
