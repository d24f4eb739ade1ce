"""Which weights the tile-wise FP8 matmuls take, and the shapes of their operators' results.

plugin/csrc/fsdp/tile_linear.cpp defines the operators.
"""

from collections.abc import Sequence
from functools import cache

import torch

from fp8comm import _C

TILE = _C.SCALE_GROUPS["tile"][0]
LINEAR = torch.ops.fp8comm.linear.default

# Codes and scales.
Operand = Sequence[torch.Tensor]


@cache
def _has_blockwise_matmul(device: torch.device) -> bool:
    """cuBLAS has it from 12.9, and only for Hopper."""
    release = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return release >= (12, 9) and torch.cuda.get_device_capability(device)[0] == 9


def obstacle(shape: Sequence[int], scaling: str, device: torch.device) -> str:
    """Why a linear layer cannot multiply by such a weight in FP8, or ""."""
    if scaling != "tile":
        return "scaling"
    if len(shape) != 2 or shape[0] % TILE or shape[1] % TILE:
        return "shape"
    return "" if device.type == "cpu" or _has_blockwise_matmul(device) else "gpu"


def _fake_cast(x: torch.Tensor, both_ways: bool) -> list[torch.Tensor]:
    def operand(rows: int, columns: int) -> list[torch.Tensor]:
        scales = x.new_empty_strided((rows, columns // TILE), (1, rows), dtype=torch.float32)
        return [x.new_empty((rows, columns), dtype=torch.float8_e4m3fn), scales]

    width = x.shape[-1]
    tokens = (x.numel() // width + TILE - 1) // TILE * TILE
    return operand(tokens, width) + (operand(width, tokens) if both_ways else [])


def _fake_forward(
    x: Operand,
    weight: Operand,
    bias: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    return x[0].new_empty(shape, dtype=dtype)


def _fake_backward(
    gradient: torch.Tensor,
    weight: Operand,
    x: Operand,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> list[torch.Tensor]:
    *tokens, outputs = gradient.shape
    of_x = [gradient.new_empty((*tokens, weight[0].shape[1]), dtype=x_dtype)] if weight else []
    return of_x + ([gradient.new_empty((outputs, x[0].shape[0]), dtype=weight_dtype)] if x else [])


torch.library.register_fake("fp8comm::cast_two_ways", _fake_cast)
torch.library.register_fake("fp8comm::tile_linear", _fake_forward)
torch.library.register_fake("fp8comm::tile_linear_backward", _fake_backward)
