"""torchao as a second oracle. It runs on the CPU, whatever the device under test."""

import pytest
import torch

import fp8comm
from samples import E4M3, E5M2, WIDE, assert_same, noise

pytest.importorskip("torchao")

from torchao.float8 import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

SHAPE = (256, 384)


def group_a_row(x, scaling):
    if scaling == "tile":
        return x.reshape(2, 128, 3, 128).transpose(1, 2).reshape(6, -1)
    return x.reshape(-1, 128) if scaling == "block" else x


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "tile"])
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("pow2", [False, True])
def test_fp32_scales(device, scaling, fp8, pow2):
    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    for seed, wide in enumerate(WIDE):
        x = noise(*SHAPE, dtype=wide, seed=seed)
        ours = fp8comm.quantize(x.to(device), fp8comm.Recipe(scaling, fp8, pow2))
        theirs = hp_tensor_to_float8_dynamic(
            group_a_row(x, scaling),
            fp8,
            LinearMMConfig(),
            round_scales_to_power_of_2=pow2,
            **({} if scaling == "tensor" else by_row),
        )
        assert_same(group_a_row(ours.data.cpu(), scaling), theirs._data)
        assert_same(ours.scale.flatten(), theirs._scale.reciprocal().flatten())


@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16], ids=str)
def test_mx(device, fp8, wide):
    x = noise(*SHAPE, dtype=wide)
    ours = fp8comm.quantize(x.to(device), fp8comm.Recipe("mx", fp8))
    scale, codes = to_mx(x, fp8, 32, ScaleCalculationMode.RCEIL)
    assert_same(ours.scale, scale.reshape(ours.scale.shape))
    assert_same(ours.data, codes)
