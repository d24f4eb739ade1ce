"""The two casts that feed a tile-wise matmul, against the oracle."""

import pytest
import torch
import torch.nn.functional as F

import oracle
from fp8comm import _C
from samples import E4M3, WIDE, assert_all_same, noise


def assert_cast_both_ways(x, device):
    matrix = x.flatten(0, -2).float()
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % 128))
    operands = _C.cast_two_ways(x.to(device), True, True)
    for (codes, scales), whole in zip(operands, (padded, padded.t().contiguous()), strict=True):
        assert scales.stride() == (1, len(whole))
        assert_all_same([codes, scales.contiguous()], oracle.quantize(whole, "block"))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("shape", [(1, 128), (128, 128), (3, 43, 384), (1290, 256)], ids=str)
def test_both_orientations(device, dtype, shape):
    assert_cast_both_ways(noise(*shape, dtype=dtype), device)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_special_values_stay_in_their_row_and_column(device, dtype):
    x, limits = noise(200, 256, dtype=dtype), torch.finfo(dtype)
    x[3], x[:, 9], x[150, :128] = 0, -0.0, limits.smallest_normal / 4
    x[5, 7], x[130, 200], x[77, 131], x[199, 0] = torch.nan, torch.inf, -torch.inf, limits.min
    assert_cast_both_ways(x, device)


def test_one_orientation(device):
    x = noise(130, 256).to(device)
    upright, transposed = _C.cast_two_ways(x, True, True)
    first, nothing = _C.cast_two_ways(x, True, False)
    neither, second = _C.cast_two_ways(x, False, True)
    assert nothing is neither is None
    assert_all_same([*first, *second], [*upright, *transposed])


def parts_of(x):
    return [part for operand in _C.cast_two_ways(x, True, True) for part in operand]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_a_refresh_sees_any_change(device, dtype):
    x = noise(200, 256, dtype=dtype).to(device)
    shared = _C.SharedCast(x, True)
    changes = [
        lambda: x[199, 255].neg_(),
        lambda: x[:, 1:4].neg_(),
        lambda: x.neg_(),
        # These swap rows, columns, and the patches of two of a GPU's threads.
        lambda: x[:2].copy_(x[:2].flip(0)),
        lambda: x[:, :4].copy_(x[:, :4].roll(2, 1)),
        lambda: x[:8, :16].copy_(x[:8, :16].roll(8, 1)),
        lambda: x[:32, :8].copy_(x[:32, :8].roll(16, 0)),
        # The second brings back the values of the cast before last.
        *[lambda: x[130, 3].neg_()] * 2,
    ]
    for change in changes:
        change()
        shared.refresh(x)
        assert_all_same(shared.parts, parts_of(x))


def test_a_refresh_casts_only_the_tiles_that_changed(device):
    x = noise(200, 256).to(device)
    shared = _C.SharedCast(x, False)
    codes = shared.parts[0].view(torch.uint8).zero_()
    x[130, 3] *= -1
    shared.refresh(x)
    expected = torch.zeros_like(codes)
    expected[128:, :128] = parts_of(x)[0].view(torch.uint8)[128:, :128]
    assert_all_same([codes], [expected])


def test_strided_and_misaligned_inputs(device):
    memory = noise(256 * 128 + 1).to(device)
    for x in (memory[1:].view(256, 128), memory[:-1].view(128, 256).t(), memory[0].expand(5, 128)):
        assert_cast_both_ways(x, device)


@pytest.mark.parametrize("tiles", [(1, 1), (4, 2), (3, 5), (11, 2)], ids=str)
def test_a_transposed_weight_is_the_transpose_quantized(device, tiles):
    weight = noise(128 * tiles[0], 128 * tiles[1])
    codes, scales = (part.to(device) for part in oracle.quantize(weight, "tile"))
    expected, unpadded = oracle.quantize(weight.t().contiguous(), "tile")
    assert_all_same(
        _C.transpose_tiles(codes, scales), [expected, F.pad(unpadded, (0, -tiles[0] % 4))]
    )


def test_refusals():
    with pytest.raises(ValueError, match="has 100 columns; it takes a multiple of 128"):
        _C.cast_two_ways(torch.ones(4, 100), True, True)
    with pytest.raises(TypeError, match="x is Double"):
        _C.cast_two_ways(torch.ones(4, 128).double(), True, True)
    with pytest.raises(ValueError, match=r"shape \[100, 128\]; it takes multiples of 128"):
        _C.transpose_tiles(torch.ones(100, 128).to(E4M3), torch.ones(1, 1))
    with pytest.raises(ValueError, match="but its codes are"):
        _C.SharedCast(torch.ones(4, 128), True).refresh(torch.ones(4, 256))
    with pytest.raises(ValueError, match="its tiles' scales"):
        _C.transpose_tiles(torch.ones(256, 128).to(E4M3), torch.ones(1, 1))
