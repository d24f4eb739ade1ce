import math

import pytest
import torch

import fp8comm
import oracle
from fp8comm import Recipe, ScaledTensor
from samples import (
    E4M3,
    E5M2,
    SCALINGS,
    WIDE,
    assert_quantized,
    assert_same,
    every_byte,
    noise,
    pattern,
)


def codes_of(scaled):
    return scaled.data.view(torch.uint8).tolist()


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("wide", WIDE, ids=str)
def test_equals_the_oracle(device, scaling, fp8, wide):
    for seed, shape in enumerate([(1, 1), (3, 17), (130, 257), (2, 129, 128), (2, 4097)]):
        recipe = Recipe(scaling, fp8, pow2=seed % 2 == 1)
        x = noise(*shape, dtype=wide, seed=seed)
        scaled = fp8comm.quantize(x.to(device), recipe)
        assert scaled.data.device.type == device
        assert_quantized(scaled, x, recipe)
        expected = oracle.dequantize(scaled.data, scaled.scale, scaling, wide)
        assert_same(scaled.dequantize(wide), expected)


@pytest.mark.parametrize("scaling", ["row", "block", "mx"])
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(device, scaling, wide):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(wide).reshape(256, 256)
    assert_quantized(fp8comm.quantize(x.to(device), scaling), x, Recipe(scaling))


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("wide", WIDE, ids=str)
def test_every_code_decodes_and_saturates(device, fp8, wide):
    codes = every_byte().repeat(4, 1).view(fp8)
    scale = torch.tensor([[1], [0.3], [1e38], [math.nan]])
    scaled = ScaledTensor(codes.to(device), scale.to(device), Recipe("row", fp8))
    assert_same(scaled.dequantize(wide), oracle.dequantize(codes, scale, "row", wide))


def test_the_scale_is_not_computed_in_bf16(device):
    x = torch.tensor([3.0, 1.234375], dtype=torch.bfloat16, device=device)
    assert codes_of(fp8comm.quantize(x, "tensor")) == [0x7E, 0x74]


def test_fp32_is_not_rounded_twice(device):
    x = torch.tensor([448, 17.03125], device=device)
    assert fp8comm.quantize(x).dequantize().tolist() == [448, 18]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_zeros_and_tiny_values(device, scaling):
    zeros = fp8comm.quantize(torch.zeros(2, 128, device=device), scaling)
    assert zeros.dequantize().count_nonzero() == 0
    tiny = torch.tensor([2.0**-125, -(2.0**-125)]).repeat(2, 64)
    scaled = fp8comm.quantize(tiny.to(device), scaling)
    assert scaled.dequantize(torch.float32).isfinite().all()
    assert_quantized(scaled, tiny, Recipe(scaling))


@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_a_given_amax_saturates(device, scaling):
    x = torch.tensor([448, 464, 465, 1000, -1000, math.inf], device=device)
    for amax in (448, 448.0, torch.tensor(448, dtype=torch.bfloat16, device=device)):
        assert codes_of(fp8comm.quantize(x, scaling, amax=amax)) == [0x7E] * 4 + [0xFE, 0x7F]


def test_an_amax_for_each_group(device):
    amax = torch.tensor([[448.0], [896.0]], device=device)
    scaled = fp8comm.quantize(torch.ones(2, 5, device=device), "row", amax=amax)
    assert scaled.scale.tolist() == [[1], [2]]
    assert codes_of(scaled) == [[0x38] * 5, [0x30] * 5]


def test_mx_scale_bytes(device):
    codes = torch.full((4, 1), 0x38, dtype=torch.uint8, device=device).view(E4M3)
    scale = torch.tensor([[0], [134], [254], [255]], dtype=torch.uint8, device=device)
    values = ScaledTensor(codes, scale.view(torch.float8_e8m0fnu), "mx").dequantize(torch.float32)
    assert_same(values, torch.tensor([[2.0**-127], [128], [2.0**127], [math.nan]]))


def test_views(device):
    x = noise(130, 259).to(device)
    for view in (x.t(), x[1:], x[:, 3:], x[::2, ::3], x[0, 1:].expand(3, -1), x[1]):
        assert_quantized(fp8comm.quantize(view), view, Recipe())


def test_scaled_views(device):
    x = pattern(130, 260)
    scaled = fp8comm.quantize(x.to(device), "tile")
    assert_same(ScaledTensor(scaled.data.t(), scaled.scale.t(), "tile").dequantize(), x.t())


@pytest.mark.parametrize(
    ("shape", "scaling", "scale_shape"),
    [
        ((0, 256), "block", (0, 2)),
        ((3, 0), "block", (3, 0)),
        ((0,), "tensor", ()),
        ((), "tensor", ()),
    ],
)
def test_empty_tensors_and_scalars(device, shape, scaling, scale_shape):
    x = torch.full(shape, 7, dtype=torch.bfloat16, device=device)
    scaled = fp8comm.quantize(x, scaling)
    assert scaled.scale.shape == scale_shape
    assert scaled.scale.isfinite().all()
    assert_same(scaled.dequantize(), x)


def test_a_scaled_tensor_copies_nothing():
    made = fp8comm.quantize(pattern(3, 200), Recipe("row", E5M2))
    scaled = ScaledTensor(made.data, made.scale, made.recipe)
    assert scaled.data is made.data
    assert scaled.scale is made.scale
    assert "shape=[3, 200]" in repr(scaled)


def test_a_parameter_is_taken_only_without_grad(device):
    weight = torch.nn.Parameter(pattern(2, 16).to(device))
    with pytest.raises(ValueError, match="quantize: x requires grad"):
        fp8comm.quantize(weight)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(fp8comm.quantize(weight).dequantize(), weight)


ONES = torch.ones(2, 256)
CODES = ONES.to(E4M3)


@pytest.mark.parametrize(
    ("x", "arguments", "error", "message"),
    [
        ([1.0], {}, TypeError, "x is a list"),
        (ONES.double(), {}, TypeError, "dtype of x is torch.float64.*torch.bfloat16"),
        (CODES, {}, TypeError, "dtype of x is torch.float8_e4m3fn"),
        (ONES.to_sparse(), {}, TypeError, "x is torch.sparse_coo"),
        (ONES.to("meta"), {}, ValueError, "x is on meta"),
        (ONES._neg_view(), {}, ValueError, "resolve_neg"),
        (ONES[0], {"recipe": "tile"}, ValueError, "tile scaling needs two dimensions"),
        (ONES, {"recipe": "rowwise"}, ValueError, "'rowwise'.*tensor, row"),
        (ONES, {"recipe": None}, TypeError, "recipe is None"),
        (ONES, {"amax": -1}, ValueError, "amax is -1"),
        (ONES, {"amax": math.nan}, ValueError, "amax is nan"),
        (ONES, {"amax": torch.ones(2)}, ValueError, r"amax has shape \[2\].*\[2, 2\]"),
        (ONES, {"amax": "448"}, TypeError, "amax is a str"),
    ],
)
def test_bad_arguments(x, arguments, error, message):
    with pytest.raises(error, match=message):
        fp8comm.quantize(x, **arguments)


def test_freed_storage_is_refused():
    x = torch.ones(64)[8:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="needs 256 bytes, but its storage has 0"):
        fp8comm.quantize(x)


@pytest.mark.parametrize(
    ("data", "scale", "recipe", "error", "message"),
    [
        (ONES, torch.ones(2, 2), "block", TypeError, "data is torch.float32"),
        (CODES, torch.ones(2, 2), Recipe(dtype=E5M2), TypeError, "recipe has torch.float8_e5m2"),
        (CODES, torch.ones(2, 8), "mx", TypeError, "takes torch.float8_e8m0fnu"),
        (CODES, torch.ones(2), "row", ValueError, r"scale has shape \[2\]; 'row' takes \[2, 1\]"),
        (CODES, 1.0, "tensor", TypeError, "scale is a float"),
    ],
)
def test_bad_scaled_tensors(data, scale, recipe, error, message):
    with pytest.raises(error, match=f"ScaledTensor: .*{message}"):
        ScaledTensor(data, scale, recipe)


def test_bad_dequantize():
    scaled = fp8comm.quantize(ONES)
    with pytest.raises(TypeError, match=r"dequantize: dtype is torch\.int32"):
        scaled.dequantize(torch.int32)
    scaled.scale.resize_(1)
    with pytest.raises(ValueError, match="no longer fits"):
        scaled.dequantize()


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="scale is on cpu and data on cuda"):
        ScaledTensor(CODES.to(gpu), torch.ones(2, 2), "block")
    with pytest.raises(ValueError, match="amax is on cpu and x on cuda"):
        fp8comm.quantize(ONES.to(gpu), amax=torch.ones(2, 2))
