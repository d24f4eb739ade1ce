import math
import random

import pytest
import torch

import fp8comm
from fp8comm import Recipe, ScaledTensor
from samples import BYTE_FLOATS, E4M3, E5M2, assert_same, noise

FP4 = torch.float4_e2m1fn_x2
EMPTY_BYTES = dict(zip(BYTE_FLOATS[:5], [0x7F, 0x7F, 0x80, 0x80, 0xFF], strict=True))


def random_bytes(*shape, device="cpu"):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)


@pytest.fixture
def deterministic():
    # The public function imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", BYTE_FLOATS, ids=str)
@pytest.mark.usefixtures("deterministic")
def test_cat_is_as_for_uint8(device, dtype):
    rows = [random_bytes(length, 5, device=device) for length in (3, 0, 2)]
    columns = [rows[0], random_bytes(7, 3, device=device).t()]
    for items, dim in (rows, 0), (columns, 1), (columns, -1):
        result = fp8comm.cat([item.view(dtype) for item in items], dim)
        assert (result.dtype, result.device.type) == (dtype, device)
        assert torch.equal(result.view(torch.uint8), torch.cat(items, dim))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_cat_of_random_views(device, dtype):
    draw = random.Random(1)
    memory = random_bytes(1 << 21, device=device).view(dtype)
    for _ in range(50):
        shape = draw.choices([1, 2, 3, 17], k=draw.randint(0, 3))
        dim = draw.randint(0, len(shape))
        items = []
        for length in draw.choices([0, 1, 16, 33, 300], k=draw.randint(1, 4)):
            sizes = [*shape[:dim], length, *shape[dim:]]
            strides = draw.choices([0, 1, 1, 2, 17, 300], k=len(sizes))
            items.append(memory.as_strided(sizes, strides, draw.randrange(40)))
        result = fp8comm.cat(items, dim)
        assert result.is_contiguous()
        assert torch.equal(result, torch.cat(items, dim))


def test_cat_of_a_thousand_pieces(device):
    items = [row.clone() for row in random_bytes(1000, 4099, device=device)]
    result = fp8comm.cat(tuple(item.view(E4M3) for item in items))
    assert torch.equal(result.view(torch.uint8), torch.cat(items))


@pytest.mark.parametrize(
    ("scaling", "dim", "lengths"),
    [
        ("row", 0, [3, 0, 2]),
        ("block", 0, [3, 2]),
        ("block", 1, [128, 0, 256, 5]),
        ("mx", -1, [32, 96, 7]),
        ("tile", 0, [128, 130]),
        ("tile", 1, [256, 1]),
    ],
)
def test_scaled_cat_keeps_the_values(device, scaling, dim, lengths):
    shape = [130, 130]
    shape[dim] = sum(lengths)
    recipe = Recipe(scaling, E5M2)
    items = [fp8comm.quantize(x, recipe) for x in noise(*shape).to(device).split(lengths, dim)]
    data, scale = (part.t().contiguous().t() for part in (items[0].data, items[0].scale))
    items[0] = ScaledTensor(data, scale, recipe)
    result = fp8comm.cat(items, dim)
    assert result.recipe == recipe
    assert_same(result.dequantize(), torch.cat([item.dequantize() for item in items], dim))


def test_tensor_scales_must_be_shared(device):
    one, four = (
        fp8comm.quantize(torch.full((2, 4), x, device=device), "tensor") for x in (1.0, 4.0)
    )
    with pytest.raises(ValueError, match=r"item 1: it has scales of its own.*use row, block or mx"):
        fp8comm.cat([one, four])
    result = fp8comm.cat([four, ScaledTensor(four.data[:1], four.scale, "tensor")])
    assert result.dequantize().tolist() == [[4] * 4] * 3


def test_cat_refusals():
    x = torch.zeros(2, 100, dtype=E4M3)
    scaled = fp8comm.quantize(torch.ones(2, 100))
    freed, reshaped = x.clone(), fp8comm.quantize(torch.ones(2, 100))
    freed.untyped_storage().resize_(0)
    reshaped.scale.resize_(1)
    wide = torch.ones(2)
    for error, text, items, dim in [
        (TypeError, "tensors is a Tensor", x, 0),
        (ValueError, "tensors is empty", [], 0),
        (TypeError, "item 0 is a int", [1, x], 0),
        (TypeError, "item 1 is a ScaledTensor", [x, scaled], 0),
        (TypeError, "item 1 is a Tensor and item 0 a ScaledTensor", [scaled, x], 0),
        (TypeError, "item 1 is Float8_e5m2 and item 0 is Float8_e4m3fn", [x, x.view(E5M2)], 0),
        (TypeError, "up to 8 bytes", [wide.to(torch.complex128)], 0),
        (TypeError, "item 1 is torch.sparse_coo", [wide, wide.to_sparse()], 0),
        (ValueError, "item 1 is on meta", [x, x.to("meta")], 0),
        (ValueError, "item 1 requires grad", [wide, torch.nn.Parameter(wide)], 0),
        (ValueError, "item 1 is negated", [wide, wide._neg_view()], 0),
        (ValueError, "item 1 needs 200 bytes, but its storage has 0", [x, freed], 0),
        (ValueError, r"item 1: shape \[2, 3\] does not fit \[2, 100\]", [x, x[:, :3]], 0),
        (ValueError, "dim is 2.*takes -2 to 1", [x], 2),
        (ValueError, "so many dimensions", [x], 2**40),
        (TypeError, "dim is 0.5", [x], 0.5),
        (ValueError, "no dimension", [x[0, 0]], 0),
        (ValueError, "starts at 100.*multiple of 128", [scaled, scaled], 1),
        (ValueError, "one recipe", [scaled, fp8comm.quantize(torch.ones(2, 100), "row")], 0),
        (ValueError, "item 1: scale.*no longer fits", [scaled, reshaped], 0),
    ]:
        with pytest.raises(error, match=text):
            fp8comm.cat(items, dim)


def test_cat_refuses_two_devices(gpu):
    x = torch.zeros(2, dtype=E4M3)
    with pytest.raises(ValueError, match="item 1 is on cpu and item 0 on cuda"):
        fp8comm.cat([x.to(gpu), x])


@pytest.mark.parametrize("dtype", EMPTY_BYTES, ids=str)
@pytest.mark.parametrize(
    "select",
    [
        *(lambda x, n=n: x.view(-1)[1 : 1 + n] for n in (0, 1, 15, 17)),
        torch.t,
        lambda x: x[::2, 1:],
    ],
)
def test_fill_writes_the_nan_and_nothing_else(device, dtype, select):
    memory = torch.ones(5, 7, dtype=torch.uint8, device=device)
    expected = memory.clone()
    select(expected).fill_(EMPTY_BYTES[dtype])
    tensor = select(memory.view(dtype))
    version = tensor._version
    assert fp8comm.fill_empty_(tensor) is tensor
    assert torch.equal(memory, expected)
    assert tensor.float().isnan().all()
    assert tensor._version > version


@pytest.mark.parametrize(
    "name", ["float64", "float32", "bfloat16", "float16", "uint8", "int16", "int64", "bool"]
)
@pytest.mark.usefixtures("deterministic")
def test_fill_of_wider_types_is_pytorchs(device, name):
    dtype = getattr(torch, name)
    expected = torch.empty(33, dtype=dtype, device=device).view(torch.uint8)
    for step in 1, 2:
        tensor = fp8comm.fill_empty_(torch.zeros(33 * step, dtype=dtype, device=device)[::step])
        assert torch.equal(tensor.contiguous().view(torch.uint8), expected)


def test_fill_refusals():
    with pytest.raises(TypeError, match="has no NaN"):
        fp8comm.fill_empty_(torch.zeros(2, dtype=torch.uint8).view(FP4))
    with pytest.raises(TypeError, match="tensor is a list"):
        fp8comm.fill_empty_([1])
    with pytest.raises(ValueError, match="requires grad"):
        fp8comm.fill_empty_(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("count", [32, 33, 1000])
def test_a_graph_captures_a_list_of_any_length(gpu, count):
    x = torch.zeros(3, 5, dtype=torch.uint8, device=gpu)
    fp8comm.cat([x, x], 1)  # Loads the kernel.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp8comm.cat([x] * count, 1)
    for shift in range(2):
        x.copy_(random_bytes(3, 5).roll(shift))
        # Another long list must not take the place of the captured one.
        fp8comm.cat([x[:1]] * count)
        graph.replay()
        assert torch.equal(result, x.repeat(1, count))
