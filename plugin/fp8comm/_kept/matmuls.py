"""The three tile-wise FP8 matmuls of a linear layer, and the casts that feed them.

kernels/operands.hpp describes the operands. Each function here is also an operator, which it calls
when a tracer must see it.
"""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F

from fp8comm import _C
from fp8comm._compat.scaled_mm import blockwise_mm
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import wrap

TILE = _C.SCALE_GROUPS["tile"][0]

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


def _product_on_cpu(left: Operand, right: Operand, scaling: str) -> torch.Tensor:
    (codes, scales), recipe = right, Recipe(scaling)
    unpadded = scales[:, : codes.shape[1] // TILE]
    a = wrap(left[0], left[1], Recipe("block")).dequantize(torch.float32)
    with torch.autocast("cpu", enabled=False):
        return a @ wrap(codes, unpadded, recipe).dequantize(torch.float32).t()


def _product(
    left: Operand,
    right: Operand,
    scaling: str,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """left @ right.T + bias. `left` has block scales, and `right` those of `scaling`."""
    (a, a_scales), (b, b_scales) = left, right
    if a.numel() == 0:
        return a.new_zeros(a.shape[0], b.shape[0], dtype=dtype)
    if a.is_cpu:
        product = _product_on_cpu(left, right, scaling)
        return (product if bias is None else product + bias).to(dtype)
    if bias is not None and dtype == torch.float32:
        # cuBLAS adds a bias only to a result of 16 bits.
        return _product(left, right, scaling, dtype).add_(bias)
    tiles = scaling == "tile"
    return blockwise_mm(a, a_scales, b.t(), b_scales.t() if tiles else b_scales, tiles, bias, dtype)


def _cast(x: torch.Tensor, both_ways: bool) -> list[torch.Tensor]:
    return [part for operand in _C.cast_two_ways(x, True, both_ways) for part in operand or ()]


def _fake_cast(x: torch.Tensor, both_ways: bool) -> list[torch.Tensor]:
    def operand(rows: int, columns: int) -> list[torch.Tensor]:
        scales = x.new_empty_strided((rows, columns // TILE), (1, rows), dtype=torch.float32)
        return [x.new_empty((rows, columns), dtype=torch.float8_e4m3fn), scales]

    width = x.shape[-1]
    tokens = (x.numel() // width + TILE - 1) // TILE * TILE
    return operand(tokens, width) + (operand(width, tokens) if both_ways else [])


def _forward(
    x: Operand,
    weight: Operand,
    bias: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    codes, scales = weight
    count = scales.shape[1]
    if padding := _C.padded_scale_count(count) - count:
        scales = F.pad(scales, (0, padding))
    if bias is not None:
        bias = bias.to(dtype).contiguous()
    # Unlike a view, which autograd would not let the caller write to, this drops the padding.
    return _product(x, (codes, scales), "tile", dtype, bias).resize_(shape)


def _backward(
    gradient: torch.Tensor,
    weight: Operand,
    x: Operand,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> list[torch.Tensor]:
    upright, transposed = _C.cast_two_ways(gradient, bool(weight), bool(x))
    results = []
    if upright:
        of_x = _product(upright, _C.transpose_tiles(weight[0], weight[1]), "tile", x_dtype)
        results.append(of_x.resize_(*gradient.shape[:-1], of_x.shape[1]))
    del upright
    if transposed:
        # A hook that offloads saved tensors may bring them back in rows.
        if x[1].stride(0) != 1:
            x = x[0], x[1].t().contiguous().t()
        results.append(_product(transposed, x, "block", weight_dtype))
    return results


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


_CAST = define("cast_two_ways(Tensor x, bool both_ways) -> Tensor[]", _cast, _fake_cast)
_FORWARD = define(
    "tile_linear(Tensor[] x, Tensor[] weight, Tensor? bias, SymInt[] shape, ScalarType dtype) "
    "-> Tensor",
    _forward,
    lambda x, weight, bias, shape, dtype: x[0].new_empty(shape, dtype=dtype),
)
# It is one operator so that no compiler transposes the weight in forward, and holds that copy.
_BACKWARD = define(
    "tile_linear_backward(Tensor gradient, Tensor[] weight, Tensor[] x, ScalarType x_dtype, "
    "ScalarType weight_dtype) -> Tensor[]",
    _backward,
    _fake_backward,
)


def cast(x: torch.Tensor, both_ways: bool) -> list[torch.Tensor]:
    """The codes and scales of `x`, and with `both_ways` then those of its transpose."""
    return (_CAST if is_traced() else _cast)(x, both_ways)


def forward(
    x: Operand,
    weight: Operand,
    bias: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    """The layer's output, which has `shape` and `dtype`."""
    return (_FORWARD if is_traced() else _forward)(x, weight, bias, shape, dtype)


def backward(
    gradient: torch.Tensor,
    weight: Operand,
    x: Operand,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
) -> list[torch.Tensor]:
    """The input's gradient unless `weight` is empty, and then the weight's unless `x` is.

    x: the transpose that cast() returned.
    """
    return (_BACKWARD if is_traced() else _backward)(gradient, weight, x, x_dtype, weight_dtype)
