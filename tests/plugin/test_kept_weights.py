"""Which weights keep_fp8 keeps, and what a module can do with one."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8comm
import oracle
from fp8comm._kept import matmuls
from fp8comm.fsdp import scaled
from fsdp_models import Products, initialized, line
from fsdp_pair import FP32
from kept_reference import Gated, assert_near, kept, require_blockwise, step, three_products
from logs import logged
from samples import (
    SCALINGS,
    afresh,
    assert_all_same,
    assert_quantized,
    assert_same,
    fallbacks,
    noise,
)


def in_fp8(model):
    """The names of the parameters that are unsharded in FP8."""
    model.unshard()
    names = {name for name, p in model.named_parameters() if type(p) is not nn.Parameter}
    model.reshard()
    return names


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_gives_the_whole_weight_quantized(group, device, scaling):
    recipe = fp8comm.Recipe(scaling, pow2=scaling == "row")
    model = Products([(200, 144), (4, 130, 160), (2, 3)])
    model = kept(model, group, device, keep_fp8=["w*"], weights=recipe)
    for _ in range(2):
        masters = [p.full_tensor() for p in model.parameters()]
        model.unshard()
        for weight, whole in zip(model.parameters(), masters, strict=True):
            assert (weight.shape, weight.dtype) == (whole.shape, torch.bfloat16)
            assert_quantized(scaled(weight), whole, recipe)
        assert_same(scaled(model.w1[2]).dequantize(), scaled(model.w1).dequantize()[2])
        parts = scaled(model.w1)
        model.reshard()
        assert parts.data.untyped_storage().nbytes() == 0
        assert (parts.scale.untyped_storage().nbytes() == 0) == (scaling in ("block", "mx"))
        model.w0.detach().mul_(5)


@pytest.mark.ranks(2)
def test_scales_arrive_over_peer_memory(group):
    with afresh(group, FP8COMM_TRANSPORT="peer"):
        model = kept(Products([(200, 144)]), group, "cpu", keep_fp8=["w0"])
        whole = model.w0.full_tensor()
        model.unshard()
        assert fp8comm._groups.communicator(group).stats().peer_collectives > 0
    assert_quantized(scaled(model.w0), whole, fp8comm.Recipe("tile"))


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ scaled(weight).dequantize(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ scaled(weight).dequantize(x.dtype).mT, x.mT @ gradient


def own_kernel(x, weight):
    return OwnKernel.apply(x, weight)


def by_halves(x, weight):
    return torch.cat([x @ half for half in weight.chunk(2, -1)], -1)


class Experts(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.stack, self.multiply = nn.Parameter(torch.empty(3, 128, 128)), multiply

    def forward(self, x):
        return self.multiply(x, self.stack)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["tile", "mx"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("multiply", "decodings"), [("own", [0]), ("bmm", [1, 2]), ("sliced", [1])]
)
def test_other_operators_decode_and_are_counted(
    group, device, scaling, compiled, multiply, decodings
):
    function = {"own": own_kernel, "bmm": torch.bmm, "sliced": by_halves}[multiply]
    model = kept(Experts(function), group, device, keep_fp8=["stack"], weights=scaling)
    decoded = kept(
        Experts(torch.bmm if multiply == "own" else function),
        group,
        device,
        keep_fp8=False,
        weights=scaling,
    )
    if compiled:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    x, gradient = noise(2, 3, 10, 128).to(device)
    with fallbacks(group) as added:
        found = step(model, x, gradient)
    assert_all_same(found, step(decoded, x, gradient))
    # Backward decodes again, unless a compiler has saved the result.
    assert added.get("decoded_on_use", 0) in decodings


@pytest.mark.ranks(2)
def test_one_expert_of_a_stack_multiplies_in_fp8(group, device):
    require_blockwise(device)
    model = Experts(lambda x, stack: F.linear(x, stack[1]))
    model = kept(model, group, device, keep_fp8=["stack"])
    x, gradient = noise(2, 10, 128).to(device)
    output, of_x, of_stack = step(model, x, gradient)
    expected = three_products(x, model.stack.full_tensor()[1], gradient)
    for actual, value in zip((output, of_x, of_stack[1]), expected, strict=True):
        assert_near(actual, value)
    assert not of_stack[::2].any()


@pytest.mark.ranks(1)
def test_reads_give_the_decoded_values_and_writes_are_refused(group, device):
    model = kept(Products([(128, 256)]), group, device, FP32, keep_fp8=["w0"])
    expected = oracle.round_trip(model.w0.full_tensor().detach(), "tile")
    model.unshard()
    reads = [
        torch.Tensor.clone,
        torch.Tensor.double,
        lambda w: w.t().contiguous(),
        lambda w: w.T + 0,
        lambda w: w.t().t()[5:9] + 0,
        lambda w: w.view(256, 128) + 0,
        lambda w: torch.cat([w, w.data]),
        torch.zeros_like,
    ]
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert_all_same([read(model.w0) for read in reads], [read(expected) for read in reads])
    with torch.inference_mode():
        assert_same(model.w0.to(torch.float64).mul_(2), 2 * expected.double())
    for write in (
        lambda w: w.mul_(2),
        lambda w: w.data[:5].zero_(),
        lambda w: w.chunk(2)[1].t()[3].fill_(1),
        lambda w: w.data.__setitem__(3, 0),
        lambda w: setattr(w, "data", torch.zeros_like(w)),
    ):
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"keep_fp8: .* would write"):
            write(model.w0)
    with pytest.raises(RuntimeError, match="no wide memory to point at"):
        model.w0.contiguous().data_ptr()
    with pytest.raises(ValueError, match="is transposed"):
        scaled(model.w0.t())
    model.reshard()
    with pytest.raises(ValueError, match="a DTensor, is not in FP8"):
        scaled(model.w0)


class Custom(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t()


def zoo():
    model = nn.Module()
    model.embedding, model.fits = nn.Embedding(384, 128), nn.Linear(128, 256)
    model.spared, model.odd = nn.Linear(256, 128), nn.Linear(128, 200)
    model.custom, model.head = Custom(128, 128), nn.Linear(128, 384)
    return model


@pytest.mark.ranks(1, 2)
def test_true_keeps_the_linears_that_can_and_logs_the_others(group, device):
    require_blockwise(device)
    with logged() as messages:
        model = kept(zoo(), group, device, exempt=["spared.*"])
    assert in_fp8(model) == {"fits.weight"}

    # The others travel as they would without keep_fp8, which in a unit of one rank is exactly.
    other = kept(zoo(), group, device, keep_fp8=False, exempt=["spared.*"])
    model.unshard(), other.unshard()
    pairs = zip(model.named_parameters(), other.parameters(), strict=True)
    assert_all_same(*zip(*((a, b) for (name, a), b in pairs if name != "fits.weight"), strict=True))

    for text in (
        "1 tensor as tile e4m3fn;",
        "1 kept and multiplied in FP8: fits.weight",
        "1 not kept in FP8 (exempt): spared.weight",
        "1 not kept in FP8 (shape): odd.weight",
        "1 not kept in FP8 (module): custom.weight",
        "1 not kept in FP8 (embedding): head.weight",
    ):
        assert group.rank() > 0 or text in messages[0]


@pytest.mark.ranks(2)
def test_patterns_keep_what_they_name_unless_it_is_exempt(group, device):
    patterns = ["odd.*", "head.weight", "spared.weight"]
    with logged() as messages:
        model = kept(zoo(), group, device, keep_fp8=patterns, exempt=["spared.*"])
    assert in_fp8(model) == {"odd.weight", "head.weight"}
    if group.rank() == 0:
        assert "which F.linear decodes (shape): odd.weight" in messages[0]
        assert "not kept in FP8 (vector): odd.bias" in messages[0]


@pytest.mark.ranks(1)
def test_a_gpu_without_blockwise_fp8_gets_decoded_weights(group, gpu):
    with mock.patch.object(matmuls, "_has_blockwise_matmul", return_value=False), logged() as log:
        assert not in_fp8(kept(Gated(), group, gpu))
    assert "3 not kept in FP8 (gpu)" in log[0]


@pytest.mark.ranks(4)
def test_an_integer_reshard_keeps_nothing(group, device):
    model = initialized(Gated()).to(device)
    fully_shard(model, mesh=line(group, device), reshard_after_forward=2)
    with logged() as messages:
        fp8comm.fsdp.enable(model, keep_fp8=True)
    assert not in_fp8(model)
    assert group.rank() > 0 or "3 not kept in FP8 (post_forward_regather)" in messages[0]


@pytest.mark.ranks(2)
def test_the_export_has_the_codes_of_training(group, device):
    require_blockwise(device)
    model = kept(Gated(), group, device)
    exported = dict(fp8comm.export.tensors(model))
    model.unshard()
    parts = scaled(model.up.weight)
    assert_all_same(
        [exported["up.weight"], exported["up.weight_scale_inv"]], [parts.data, parts.scale]
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("enable", [fp8comm.enable, fp8comm.fsdp.enable], ids=["any", "fsdp"])
def test_refusals(group, enable):
    model = fully_shard(Gated(), mesh=line(group, "cpu"))
    for arguments, kind, message in [
        ({"keep_fp8": "up.weight"}, TypeError, "takes True, False or a list of patterns"),
        ({"keep_fp8": ["nothing"]}, ValueError, "keep_fp8 has 'nothing', which matches no"),
        ({"keep_fp8": True, "weights": None}, ValueError, "weights is None; keep_fp8 takes"),
        ({"keep_fp8": ["up.*"], "weights": "fp6"}, ValueError, "weights is e2m3; keep_fp8 takes"),
        ({"keep_fp8": True, "weights": "row"}, ValueError, "takes 'auto' or 'tile'"),
    ]:
        with pytest.raises(kind, match=message):
            enable(model, **arguments)
