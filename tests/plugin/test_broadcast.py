import random

import pytest
import torch

import fp8comm
from fp8comm import Recipe, ScaledTensor
from reference import over_the_wire
from samples import (
    BYTE_FLOATS,
    E5M2,
    SCALINGS,
    WIDE,
    assert_quantized,
    assert_refused,
    assert_same,
    counted,
    every_byte,
    noise,
    pattern,
    random_recipe,
)


def held_by(src, values, group, device):
    return (values if group.rank() == src else torch.zeros_like(values)).to(device, copy=True)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_src_keeps_its_own_and_the_rest_get_it_quantized(group, device, scaling):
    draw = random.Random(scaling)
    for src in range(group.size()):
        values = noise(draw.randint(1, 200), draw.randint(1, 300), dtype=draw.choice(WIDE))
        x, recipe = held_by(src, values, group, device), random_recipe(draw, scaling)
        assert fp8comm.broadcast(x, src, recipe, group=group) is x
        assert_same(x, values if group.rank() == src else over_the_wire(values, recipe, x.dtype))


@pytest.mark.ranks(2)
def test_a_scalar_and_nothing(group, device):
    scalar = held_by(1, torch.tensor(7.0), group, device)
    fp8comm.broadcast(scalar, 1, group=group)
    with counted(group) as added:
        fp8comm.broadcast(torch.ones(0, 16, device=device), 0, group=group)
    assert scalar.item() == 7
    assert added["wire_bytes"] == 0


@pytest.mark.ranks(2)
def test_a_strided_view_is_filled_and_its_gaps_are_not(group, device):
    expected = torch.ones(6, 300, dtype=torch.bfloat16)
    expected[:, ::2] = pattern(6, 150)
    base = torch.ones_like(expected, device=device)
    base[:, ::2] = held_by(0, pattern(6, 150), group, device)
    fp8comm.broadcast(base[:, ::2], 0, group=group)
    assert_same(base, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_scaled_tensor_travels_as_it_is(group, device, scaling):
    values, recipe = noise(130, 260), Recipe(scaling, E5M2)
    dense = fp8comm.quantize(held_by(1, values, group, device), recipe)
    # Column-major, as torch._scaled_mm takes its second operand.
    data, scale = (
        part.t().clone(memory_format=torch.contiguous_format).t()
        for part in (dense.data, dense.scale)
    )
    strided = ScaledTensor(data, scale, recipe)
    for x in (dense, strided):
        assert fp8comm.broadcast(x, 1, "row", group=group) is x
    assert_quantized(dense, values, recipe)
    assert_quantized(strided, values, recipe)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [*BYTE_FLOATS, torch.uint8, torch.int8], ids=str)
def test_bytes_travel_as_they_are(group, device, dtype):
    dense, square = (every_byte(group.rank()).to(device) for _ in range(2))
    fp8comm.broadcast(dense.view(dtype), 2, group=group)
    fp8comm.broadcast(square.view(dtype).view(16, 16).t(), 1, group=group)
    assert_same(dense, every_byte(2))
    assert_same(square, every_byte(1))


@pytest.mark.ranks(2)
def test_only_src_sends_and_autograd_sees_the_write(group, device):
    x = torch.ones(64, 1024, dtype=torch.bfloat16, device=device)
    version = x._version
    with counted(group) as added:
        fp8comm.broadcast(x, 0, group=group)
    sent = x.nbytes if group.rank() == 0 else 0
    assert added["original_bytes"] == sent
    assert 0.5 * sent <= added["wire_bytes"] <= 0.52 * sent
    assert (x._version > version) == (group.rank() != 0)


@pytest.mark.ranks(2)
def test_a_refusal_sends_nothing_and_spares_the_group(group, device):
    x = held_by(0, pattern(4, 16), group, device)
    scaled = fp8comm.quantize(x)
    one_scale = ScaledTensor(scaled.data, scaled.scale[0].expand(4, 1), "block")
    refusals = [
        (x, {"src": 2}, ValueError, "src is 2; it takes a rank of group, 0 to 1"),
        (x, {"src": -1}, ValueError, "src is -1"),
        (x, {"src": None}, TypeError, "src is None"),
        (x.long(), {"src": 0}, TypeError, "dtype of x is torch.int64"),
        (x.clone().requires_grad_(), {"src": 0}, ValueError, "x requires grad"),
        (x[0].expand(4, 16), {"src": 0}, ValueError, "x is expanded"),
        (one_scale, {"src": 0}, ValueError, "x is expanded"),
        (x[0], {"src": 0, "recipe": "tile"}, ValueError, "two dimensions"),
    ]
    assert_refused(fp8comm.broadcast, refusals, group)
    assert_same(fp8comm.broadcast(x, 0, group=group), pattern(4, 16))
