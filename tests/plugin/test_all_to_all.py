import random

import pytest
import torch

import fp8comm
import oracle
from fp8comm import Recipe
from reference import over_the_wire
from samples import (
    BYTE_FLOATS,
    E4M3,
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


def route(lengths, group, *row, dtype=torch.bfloat16):
    """Rank s has lengths[s][r] rows for rank r. Gives this rank's x, its sizes, and its slices."""
    rank = group.rank()
    inputs = [noise(sum(sent), *row, dtype=dtype, seed=s) for s, sent in enumerate(lengths)]
    slices = [x.split(sent)[rank] for x, sent in zip(inputs, lengths, strict=True)]
    sizes = {"input_split_sizes": lengths[rank], "output_split_sizes": list(map(len, slices))}
    return inputs[rank], sizes, slices


def joined(slices, recipe, dtype):
    return torch.cat([over_the_wire(part, recipe, dtype) for part in slices])


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_slice_is_quantized_by_itself(group, device, scaling):
    draw, ranks = random.Random(f"{scaling} {group.size()}"), range(group.size())
    for row in ([draw.randint(1, 300)], [3, draw.randint(1, 150)]):
        lengths = [[draw.choice([0, 1, 5, 130]) for _ in ranks] for _ in ranks]
        x, sizes, slices = route(lengths, group, *row, dtype=draw.choice(WIDE))
        recipe, out_dtype = random_recipe(draw, scaling), draw.choice(WIDE)
        result = fp8comm.all_to_all(x.to(device), recipe, out_dtype=out_dtype, group=group, **sizes)
        assert_same(result, joined(slices, recipe, out_dtype))


@pytest.mark.ranks(3, backends=["fp8", "gloo"])
@pytest.mark.parametrize(
    "lengths",
    [
        [[2, 0, 3], [0, 0, 0], [1, 0, 4]],
        [[0, 3, 0], [0, 1, 0], [0, 2, 0]],
        [[2, 0, 0], [0, 1, 0], [0, 0, 3]],
        [[0, 0, 0]] * 3,
    ],
    ids=["one is idle", "all to one", "all stay", "nothing"],
)
def test_empty_slices(group, device, lengths):
    x, sizes, slices = route(lengths, group, 200)
    x = x.to(device)
    result = fp8comm.all_to_all(x, group=group, **sizes)
    as_bytes = fp8comm.all_to_all(x.to(E4M3), group=group, **sizes)
    assert_same(result, joined(slices, Recipe(), x.dtype))
    assert_same(as_bytes, torch.cat(slices).to(E4M3))


@pytest.mark.ranks(4)
def test_the_defaults_are_even_slices_in_one_message(group, device):
    x, _, slices = route([[16] * 4] * 4, group, 1024)
    with counted(group) as added:
        result = fp8comm.all_to_all(x.to(device))
    assert_same(result, joined(slices, Recipe(), x.dtype))
    assert added["collectives"] == 1
    assert added["original_bytes"] == x.nbytes * 3 // 4
    assert 0.5 < added["wire_bytes"] / added["original_bytes"] <= 0.52


@pytest.mark.ranks(2)
def test_a_vector_and_a_transposed_input(group, device):
    vector, sizes, vectors = route([[200, 3], [129, 0]], group)
    matrix, _, matrices = route([[3, 3], [3, 3]], group, 130)
    from_vector = fp8comm.all_to_all(vector.to(device), group=group, **sizes)
    from_matrix = fp8comm.all_to_all(matrix.t().contiguous().to(device).t(), group=group)
    assert_same(from_vector, joined(vectors, Recipe(), vector.dtype))
    assert_same(from_matrix, joined(matrices, Recipe(), matrix.dtype))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["row", "block", "tile", "mx"])
def test_scaled_ends(group, device, scaling):
    lengths = [[128, 256], [128, 0]] if scaling == "tile" else [[5, 2], [3, 0]]
    x, sizes, slices = route(lengths, group, 200)
    x, recipe = x.to(device), Recipe(scaling, E5M2)
    scaled = fp8comm.quantize(x, recipe)
    quantized = fp8comm.all_to_all(x, recipe, keep_fp8=True, group=group, **sizes)
    kept = fp8comm.all_to_all(scaled, "tensor", keep_fp8=True, group=group, **sizes)
    decoded = fp8comm.all_to_all(scaled, group=group, **sizes)
    assert_quantized(quantized, torch.cat(slices), recipe)
    assert_quantized(kept, torch.cat(slices), recipe)
    assert_same(decoded, joined(slices, recipe, torch.bfloat16))


@pytest.mark.ranks(2)
def test_one_scale_for_everything_goes_to_everyone(group, device):
    inputs = [noise(4, 50, seed=rank) * 4**rank for rank in range(2)]
    x = fp8comm.quantize(inputs[group.rank()].to(device), "tensor")
    slices = [oracle.round_trip(whole, "tensor").chunk(2)[group.rank()] for whole in inputs]
    assert_same(fp8comm.all_to_all(x, group=group), torch.cat(slices))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [*BYTE_FLOATS, torch.uint8, torch.int8, torch.bool], ids=str)
def test_bytes_travel_as_they_are(group, device, dtype):
    rank = group.rank()
    x = torch.stack([every_byte(2 * rank), every_byte(2 * rank + 1)], dim=1).to(device)
    result = fp8comm.all_to_all(x.view(dtype).t(), group=group)
    assert result.dtype == dtype
    assert_same(result.view(torch.uint8), torch.stack([every_byte(rank), every_byte(2 + rank)]))


@pytest.mark.ranks(2)
def test_a_refusal_sends_nothing_and_spares_the_group(group, device):
    x = pattern(4, 16).to(device)

    def splits(incoming, outgoing):
        return {"output_split_sizes": incoming, "input_split_sizes": outgoing}

    refusals = [
        (x.double(), {}, TypeError, "dtype of x is torch.float64"),
        (x[0, 0], {}, ValueError, "x has 0 dimensions"),
        (x[:3], {}, ValueError, "length 3.*2 ranks"),
        (x, splits([2, 2], [4]), ValueError, "input_split_sizes is .* takes 2 lengths"),
        (x, splits([2, -2], None), ValueError, "output_split_sizes is .* at least 0"),
        (x, splits(None, [1, 3]), ValueError, "output_split_sizes is None"),
        (x, splits([3, 3], [3, 3]), ValueError, "add up to 4"),
        (x, splits([1, 1], [2, 2]), ValueError, "own slice has shape"),
        (x, {"out_dtype": E4M3}, TypeError, "out_dtype is torch.float8_e4m3fn"),
        (x.to(E4M3), {"keep_fp8": True}, ValueError, "without scales"),
        (x, {"recipe": "tensor", "keep_fp8": True}, ValueError, "scale group"),
        (fp8comm.quantize(x, "tile"), {}, ValueError, "scale group"),
    ]
    assert_refused(fp8comm.all_to_all, refusals, group)
    mine = pattern(4, 16).chunk(2)[group.rank()]
    assert_same(fp8comm.all_to_all(x, group=group), mine.repeat(2, 1))
