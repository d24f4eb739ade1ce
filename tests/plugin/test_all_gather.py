import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8comm
import oracle
from fp8comm import Recipe
from samples import (
    BYTE_FLOATS,
    E5M2,
    SCALINGS,
    WIDE,
    assert_quantized,
    assert_same,
    counted,
    every_byte,
    noise,
    pattern,
    random_recipe,
    random_sizes,
    shard,
    temporary,
)


def check_gather(whole, recipe, group, device, sizes=None, dim=0):
    x = shard(whole, group, device, sizes, dim)
    wide = fp8comm.all_gather(x, recipe, dim=dim, sizes=sizes, group=group)
    scaled = fp8comm.all_gather(x, recipe, dim=dim, sizes=sizes, group=group, keep_fp8=True)
    assert wide.device == scaled.data.device == x.device
    assert_quantized(scaled, whole, recipe)
    assert_same(wide, oracle.dequantize(scaled.data, scaled.scale, recipe.scaling, whole.dtype))


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_equals_the_unsharded_tensor_quantized(group, device, scaling):
    draw = random.Random(f"{scaling} {group.size()}")
    for dim in (0, 1, -1):
        shape = [draw.randint(1, 5), draw.randint(1, 300), draw.randint(1, 300)]
        sizes, recipe = random_sizes(draw, shape[dim], group.size()), random_recipe(draw, scaling)
        check_gather(noise(*shape, dtype=draw.choice(WIDE)), recipe, group, device, sizes, dim)


def check_even_and_uneven(group, device):
    for recipe in (Recipe("block"), Recipe("tensor")):
        check_gather(noise(12, 200), recipe, group, device)
        check_gather(noise(12, 200), recipe, group, device, [11, 0, 1])


@pytest.mark.ranks(3, backends=["fp8", "gloo"])
def test_on_any_backend(group, device):
    check_even_and_uneven(group, device)


@pytest.mark.ranks(4)
def test_on_nccl(group, gpu):
    with temporary(dist.new_group([0, 1, 2], backend="nccl")) as nccl:
        if nccl is not None:
            check_even_and_uneven(nccl, gpu)
            x = pattern(3, 30).to(gpu)
            assert_same(fp8comm.all_reduce(x.clone(), op="avg", group=nccl), x)
            with pytest.raises(NotImplementedError, match=r"x is on cpu; .* takes cuda"):
                fp8comm.all_gather(torch.ones(4), group=nccl)


@pytest.mark.ranks(4)
def test_the_defaults_are_block_and_the_default_group(group, device):
    whole = noise(8, 300)
    assert_same(fp8comm.all_gather(shard(whole, group, device)), oracle.round_trip(whole, "block"))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("rows", [2, 5, 16])
def test_short_and_empty_shards(group, device, rows):
    whole, most = pattern(rows, 16), math.ceil(rows / group.size())
    sizes = [len(whole[r * most : (r + 1) * most]) for r in range(group.size())]
    # The workspace that it gives back is full of NaN.
    fp8comm.all_gather(torch.full((16, 16), math.nan, device=device), group=group)
    x = shard(whole, group, device, sizes)
    gathered = [fp8comm.all_gather(x, name, sizes=sizes, group=group) for name in SCALINGS]
    for result in gathered:
        assert_same(result, whole)


@pytest.mark.ranks(2)
def test_nothing_to_gather(group, device):
    with counted(group) as added:
        result = fp8comm.all_gather(torch.ones(0, 16, device=device), group=group)
    assert result.shape == (0, 16)
    assert added["wire_bytes"] == 0


@pytest.mark.ranks(2)
def test_a_tile_that_spans_ranks(group, device):
    whole = torch.ones(384, 128)
    whole[200, 0] = 448
    scaled = fp8comm.all_gather(shard(whole, group, device), "tile", keep_fp8=True, group=group)
    assert_same(scaled.scale, 1 / torch.tensor([[448.0], [1], [448]]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf])
def test_one_ranks_nan_reaches_all(group, device, poison):
    whole = torch.ones(4, 16)
    whole[3, 5] = poison
    poisoned = fp8comm.all_gather(shard(whole, group, device), "tensor", group=group)
    clean = fp8comm.all_gather(shard(pattern(4, 16), group, device), "tensor", group=group)
    assert poisoned.isnan().all()
    assert_same(clean, pattern(4, 16))


@pytest.mark.ranks(2)
def test_uneven_shards_are_not_padded(group, device):
    whole, sizes = noise(137, 256), [100, 37]
    x = shard(whole, group, device, sizes)
    with counted(group) as added:
        result = fp8comm.all_gather(x, sizes=sizes, group=group)
    assert_same(result, oracle.round_trip(whole))
    assert x.numel() < added["wire_bytes"] < 1.04 * x.numel()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("out_dtype", WIDE, ids=str)
def test_out_dtype(group, device, out_dtype):
    whole = noise(6, 130)
    result = fp8comm.all_gather(shard(whole, group, device), out_dtype=out_dtype, group=group)
    assert_same(result, oracle.dequantize(*oracle.quantize(whole), "block", out_dtype))


@pytest.mark.ranks(2)
def test_a_vector_and_a_transposed_shard(group, device):
    check_gather(noise(300), Recipe(), group, device)
    whole = noise(130, 6).to(device).t()
    result = fp8comm.all_gather(shard(whole, group, device), group=group)
    assert_same(result, oracle.round_trip(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_shards_decode_with_their_own_scales(group, device, scaling):
    parts = noise(7, 200).split([5, 2])
    x = fp8comm.quantize(parts[group.rank()].to(device), scaling)
    result = fp8comm.all_gather(x, "row", sizes=[5, 2], group=group)
    assert_same(result, torch.cat([oracle.round_trip(part, scaling) for part in parts]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("scaling", "dim"), [("row", 0), ("block", 1), ("tile", 0), ("mx", 1)])
def test_scaled_shards_stay_scaled(group, device, scaling, dim):
    whole, recipe = noise(256, 256), Recipe(scaling, E5M2)
    x = fp8comm.quantize(shard(whole, group, device, dim=dim), recipe)
    assert_quantized(fp8comm.all_gather(x, dim=dim, keep_fp8=True, group=group), whole, recipe)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [*BYTE_FLOATS, torch.uint8, torch.int8], ids=str)
def test_bytes_travel_as_they_are(group, device, dtype):
    whole = torch.stack([every_byte(rank) for rank in range(3)])
    even = fp8comm.all_gather(shard(whole, group, device).view(dtype), group=group)
    sizes = [200, 0, 56]
    x = shard(whole, group, device, sizes, dim=1).view(dtype)
    uneven = fp8comm.all_gather(x, dim=1, sizes=sizes, group=group)
    assert even.dtype == uneven.dtype == dtype
    assert_same(even.view(torch.uint8), whole)
    assert_same(uneven.view(torch.uint8), whole)


@pytest.mark.ranks(4)
def test_chunks_change_no_bit(group, device):
    whole = noise(400, 520)
    small_chunks = mock.patch.dict(os.environ, FP8COMM_CHUNK_BYTES="64K")
    with small_chunks, temporary(dist.new_group([1, 3])) as pair:
        if pair is None:
            return
        check_gather(whole, Recipe("block"), pair, device)
        check_gather(whole, Recipe("tile"), pair, device, [330, 70])
        with counted(pair) as added:
            result, work = fp8comm.all_gather(shard(whole, pair, device), group=pair, async_op=True)
        work.wait()
        assert_same(result, oracle.round_trip(whole))
        assert added["collectives"] >= whole.numel() / 2**16
