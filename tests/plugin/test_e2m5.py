"""e2m5, a format for the wire alone. Its oracle searches a list of all its values."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8comm
from fp8comm import Recipe
from fsdp_models import line
from samples import assert_same, counted, noise, shard

E2M5 = Recipe("block", "e2m5")
SUBNORMALS = [step / 32 for step in range(32)]
NORMALS = [(1 + step / 32) * 2**power for power, step in itertools.product(range(3), range(32))]
VALUES = torch.tensor(SUBNORMALS + NORMALS, dtype=torch.float64)


def over_the_wire(x):
    """Of a matrix whose rows are whole blocks, in fp32."""
    blocks = x.float().reshape(-1, 128)
    amax = blocks.abs().amax(1, keepdim=True)
    multiplier = torch.full_like(amax, 7.875) / amax
    distances = ((blocks * multiplier).abs().double().unsqueeze(-1) - VALUES).abs()
    # Of two that are equally near, the even code wins.
    codes = (distances + 1e-12 * (torch.arange(128) % 2)).argmin(-1)
    decoded = VALUES[codes].float().copysign(blocks) * (torch.ones_like(amax) / multiplier)
    return decoded.reshape(x.shape)


def test_names_of_formats():
    assert Recipe(dtype="e4m3") == Recipe()
    assert Recipe(dtype="e5m2").dtype == torch.float8_e5m2
    assert E2M5.dtype == "e2m5"
    with pytest.raises(ValueError, match=r"dtype is 'e3m4'; .*'e2m5'"):
        Recipe(dtype="e3m4")


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_gather_has_the_bits_of_the_whole(group, device, dim):
    whole = noise(6, 384)
    sizes = None if dim == 0 or group.size() == 1 else [100, 0, 284]
    x = shard(whole, group, device, sizes, dim)
    gathered = fp8comm.all_gather(x, E2M5, dim=dim, sizes=sizes, group=group)
    assert_same(gathered, over_the_wire(whole).to(whole.dtype))


@pytest.mark.ranks(2)
def test_it_has_a_third_of_the_error_in_the_same_bytes(group, device):
    whole = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    errors, sent = [], []
    for recipe in (Recipe(), E2M5):
        with counted(group) as added:
            gathered = fp8comm.all_gather(shard(whole, group, device), recipe, group=group)
        errors.append((gathered.cpu() - whole).norm() / whole.norm())
        sent.append(added["wire_bytes"])
    assert sent[0] == sent[1]
    assert errors[1] < errors[0] / 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_block(group, device, bad):
    x = torch.ones(2, 256, device=device)
    x[0, 130] = bad if group.rank() == 1 else 1
    for result in (
        fp8comm.all_gather(x, E2M5, group=group)[2:],
        fp8comm.all_reduce(x.clone(), E2M5, group=group),
    ):
        assert result[0, 128:].isnan().all()
        assert result.isnan().sum() == 128


@pytest.mark.ranks(2)
def test_no_tensor_holds_its_codes(group, device):
    x = noise(2, 128).to(device)
    for call in (
        lambda: fp8comm.quantize(x, E2M5),
        lambda: fp8comm.all_gather(x, E2M5, group=group, keep_fp8=True),
        lambda: fp8comm.ScaledTensor(x.to(torch.uint8), x[:, :1].float(), E2M5),
    ):
        with pytest.raises(ValueError, match="no tensor can hold codes of e2m5"):
            call()


@pytest.mark.ranks(2)
def test_fsdp_gathers_weights_in_it(group, device):
    torch.manual_seed(0)
    model = nn.Linear(256, 64, bias=False)
    expected = over_the_wire(model.weight.detach())
    fully_shard(model.to(device), mesh=line(group, device))
    fp8comm.fsdp.enable(model, weights=E2M5)
    model.unshard()
    assert_same(model.weight.detach(), expected)
    model.reshard()
