"""F.scaled_mm for 1 x 128 scales on the left, without the wrapper that converts its arguments."""

import torch
import torch.nn.functional as F

_BY_BLOCK = [F.ScalingType.BlockWise1x128.value]
_BY_TILE = [F.ScalingType.BlockWise128x128.value]


def blockwise_mm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    b_has_tiles: bool,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    b_scaling = _BY_TILE if b_has_tiles else _BY_BLOCK
    return torch._scaled_mm_v2(
        a, b, [a_scales], _BY_BLOCK, [], [b_scales], b_scaling, [], bias, dtype
    )
