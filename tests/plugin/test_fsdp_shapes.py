"""Any shape, in every scaling and at every world size, against the reference."""

import functools
import math

import pytest
import torch
from torch import nn

import fp8comm
import oracle
from fsdp_models import HIDDEN, Bag, Block, Net, line
from fsdp_pair import BF16, FP32, Pair
from fsdp_reference import local
from samples import E5M2, SCALINGS, afresh, assert_same, counted, noise

AWKWARD = [
    (300, 130),  # Uneven, with tiles that one, two and three ranks share.
    (5, 160),  # The last of four ranks has no row.
    (1, 33),
    (3, 130, 40),  # Stacked experts.
    (6, 4, 3, 3),  # A convolution, which only some scalings shrink.
    (7, 1),
    (9,),
    (0,),
    (0, 16),
]


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_awkward_shapes(group, device, scaling):
    pair = Pair(Bag(*AWKWARD), line(group, device), reshard_after_forward=True)
    pair.enable(scaling, scaling).train().check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dim", [1, -1])
def test_sharding_on_another_dimension(group, device, scaling, dim):
    """Shards of 100 and of 24 columns cut rows, blocks and tiles; shards of 128 only rows."""
    model = Bag((130, 200), (3, 260, 48), (4, 256), (5, 6, 2, 40), (10,))
    pair = Pair(
        model, line(group, device), dim_of=lambda p: dim % p.dim(), reshard_after_forward=True
    )
    pair.enable(scaling, scaling).train().check()


@pytest.mark.skipif(torch.__version__ < "2.16", reason="FSDP2 refuses such shards")
@pytest.mark.ranks(4)
@pytest.mark.parametrize("scaling", ["block", "tile"])
def test_uneven_shards_of_another_dimension(group, device, scaling):
    pair = Pair(Bag((130, 301), (40, 5), (3, 133, 48)), line(group, device), dim_of=lambda _: 1)
    pair.enable(scaling, scaling).train().check()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scaling", ["tensor", "tile", "mx"])
def test_chunks_and_checks_change_no_bit(group, device, scaling):
    with afresh(group, FP8COMM_CHUNK_BYTES="65536", FP8COMM_CHECK="1"):
        pair = Pair(Bag(*AWKWARD, (400, 300)), line(group, device), reshard_after_forward=True)
        with counted(group) as added:
            pair.enable(scaling, scaling).train(1)
    pair.check_bits()
    assert added["collectives"] > pair.twin.traffic["collectives"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("scaling", "dim"), [("tile", 0), ("block", 1), ("mx", 1)])
def test_shards_of_whole_groups_exchange_no_magnitudes(group, device, scaling, dim):
    pair = Pair(Bag((256, 256)), line(group, device), dim_of=lambda _: dim)
    assert pair.enable(scaling, scaling).train(1).check() == {"collectives": 2}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scaling", ["tensor", "tile", "mx"])
def test_e5m2_and_powers_of_two(group, device, scaling):
    pair = Pair(Bag(*AWKWARD), line(group, device), FP32, reshard_after_forward=True)
    weights, grads = fp8comm.Recipe(scaling, pow2=True), fp8comm.Recipe(scaling, E5M2)
    pair.enable(weights, grads).train(1).enable(grads, weights).train(1).check()


class BlockWithDisabledBias(Block):
    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.down.disabled_bias = nn.Parameter(torch.empty(0))


@pytest.mark.ranks(2, 4)
def test_hidden_size_896_a_disabled_bias_and_a_tied_head(group, device):
    model = Net(depth=1, hidden=896, inner=24, tied=True, block=BlockWithDisabledBias)
    Pair(model, line(group, device)).enable("tile", "tile").train().check()


class Convolutions(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.square = nn.Conv2d(4, 5, 3, padding=1)
        self.long = nn.Conv1d(5, 4, 9, padding=4)

    def forward(self, x):
        return x + self.long(self.square(x.view(-1, 4, 6, 6)).tanh().flatten(2)).flatten(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("scaling", "no_gain"), [("block", 3), ("tile", 0)])
def test_convolutions(group, device, scaling, no_gain):
    """A scale for each row of three makes no gain, in two gathers and a reduction."""
    pair = Pair(Net(1, HIDDEN, block=Convolutions), line(group, device)).enable(scaling, scaling)
    # cuDNN's backward may sum in any order.
    with torch.backends.cudnn.flags(enabled=False):
        pair.train(1)
    assert pair.check()["no_gain"] == no_gain


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("policy", [BF16, FP32], ids=["bf16", "fp32"])
def test_a_tensor_is_quantized_just_when_that_shrinks_it(group, device, policy):
    """With its scale, a row of 4 takes as many bytes as in bf16, and one of 1 more than in fp32."""
    pair = Pair(Bag((8, 1), (8, 2), (8, 4), (8, 5)), line(group, device), policy)
    fallbacks = (3 if policy == BF16 else 1) * 2 * (group.size() - 1)
    assert pair.enable().train(1).check()["no_gain"] == fallbacks


@pytest.mark.ranks(2)
def test_a_unit_of_vectors_alone(group, device):
    pair = Pair(Bag((9,), (1,), (300,)), line(group, device)).enable("tensor", "tensor")
    assert pair.train(1).check() == {"collectives": 2, "vector": 6}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float64, E5M2], ids=str)
def test_frozen_parameters_of_other_dtypes_travel_exactly(group, device, dtype):
    model = Bag((5, 40), (5, 40))
    model.bag.w1 = nn.Parameter(torch.arange(200).view(5, 40).to(dtype), requires_grad=False)
    pair = Pair(model, line(group, device), FP32).enable()
    pair.forward([pair.batch()[0], None])
    pair.backward()
    assert pair.check() == {"collectives": 2, "dtype": 1}


@pytest.mark.ranks(2)
def test_a_model_in_float64_loses_nothing(group, device):
    """Sums in fp32 would, so PyTorch reduces its gradients."""
    pair = Pair(Bag((5, 40)).double(), line(group, device), FP32).enable()
    for seed in range(2):
        pair.forward([noise(5, 40, dtype=torch.float64, seed=seed + group.rank()) / 3])
        pair.backward()
        pair.step()
    assert pair.check() == {"collectives": 4, "dtype": 4}


@pytest.mark.ranks(2)
def test_a_parameter_without_a_gradient_in_some_steps(group, device):
    pair = Pair(Bag((6, 40), (9,), (40, 6), (3, 130)), line(group, device)).enable()
    for unused in [(0,), (), (1, 2), (3,), (0,)]:
        factors = enumerate(pair.batch())
        pair.forward([None if index in unused else factor for index, factor in factors])
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.ranks(1)
def test_one_rank_keeps_its_scales_through_reshards(group, device):
    pair = Pair(Bag((300, 130)), line(group, device)).enable("tile")
    master = local(pair.model.bag.w0).clone()
    expected = oracle.dequantize(*oracle.quantize(master, "tile"), "tile", torch.bfloat16)
    nans = functools.partial(torch.full, fill_value=math.nan, device=device)
    for _ in range(3):
        pair.model.unshard()
        held = [nans((2**power,)) for power in range(17)]
        assert_same(pair.model.bag.w0.detach(), expected)
        pair.model.reshard()
        held += [nans((2**power,)) for power in range(17)]
    assert pair.check() == {}
