"""fp8comm's numerical contract in plain PyTorch, to check the library against. Slow, and exact."""

import torch
import torch.nn.functional as F

# Rows and columns that share a scale; None is all of them.
GROUPS = {"row": (1, None), "block": (1, 128), "tile": (128, 128), "mx": (1, 32)}
NAN_CODE = 0x7F


def _group_extent(x: torch.Tensor, scaling: str) -> tuple[int, int]:
    rows, columns = GROUPS[scaling]
    return rows, columns or x.shape[-1]


def _largest(x: torch.Tensor, scaling: str) -> torch.Tensor:
    """Each group's largest magnitude, or NaN if it holds one."""
    if scaling == "tensor":
        return x.abs().amax()
    rows, columns = _group_extent(x, scaling)
    matrix = torch.atleast_2d(x.abs())
    padded = F.pad(matrix, (0, -matrix.shape[-1] % columns, 0, -matrix.shape[-2] % rows))
    largest: torch.Tensor = padded.unflatten(-1, (-1, columns)).amax(-1)
    largest = largest.unflatten(-2, (-1, rows)).amax(-2)
    return largest if x.dim() > 1 else largest[0]


def _spread(per_group: torch.Tensor, x: torch.Tensor, scaling: str) -> torch.Tensor:
    """Gives each element of `x` the value of its group."""
    if scaling == "tensor":
        return per_group
    rows, columns = _group_extent(x, scaling)
    if rows > 1:
        per_group = per_group.repeat_interleave(rows, -2)[..., : x.shape[-2], :]
    return per_group.repeat_interleave(columns, -1)[..., : x.shape[-1]]


def _divide(number: float, by: torch.Tensor) -> torch.Tensor:
    # `number / by` would multiply by a rounded reciprocal.
    return torch.full_like(by, number) / by


def quantize(
    x: torch.Tensor,
    scaling: str = "block",
    dtype: torch.dtype = torch.float8_e4m3fn,
    pow2: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales, on the CPU, of a tensor that has dimensions and elements."""
    x = x.cpu().float()
    limit = torch.finfo(dtype).max
    amax = _largest(x, scaling)
    finite = amax.isfinite()
    if scaling == "mx":
        ratio = amax * torch.tensor(1 / limit, dtype=torch.float32)
        fraction, exponent = torch.frexp(ratio.double())
        ceiling = exponent - (fraction == 0.5).int()
        biased = torch.where(ratio == 0, 0, ceiling + 127).clamp(0, 254)
        multiplier = torch.exp2(127 - biased.double()).float()
        scale = torch.where(finite, biased, 255).to(torch.uint8).view(torch.float8_e8m0fnu)
    else:
        multiplier = _divide(limit, amax.double().clamp(min=1e-12)).float()
        if pow2:
            multiplier = (multiplier.view(torch.int32) & 0x7F800000).view(torch.float32)
        scale = torch.where(finite, _divide(1, multiplier), torch.nan)
    # Some versions of PyTorch overflow to NaN in the cast.
    codes = (x * _spread(multiplier, x, scaling)).clamp(-limit, limit).to(dtype).view(torch.uint8)
    return torch.where(_spread(finite, x, scaling), codes, NAN_CODE).view(dtype), scale


def dequantize(
    codes: torch.Tensor, scale: torch.Tensor, scaling: str, dtype: torch.dtype
) -> torch.Tensor:
    values = codes.cpu().float()
    multiplier = _spread(scale.cpu().float(), values, scaling)
    product = values * multiplier
    limit = torch.finfo(dtype).max
    finite = values.isfinite() & multiplier.isfinite()
    return torch.where(finite, product.clamp(-limit, limit), product).to(dtype)


def round_trip(x: torch.Tensor, scaling: str = "block") -> torch.Tensor:
    return dequantize(*quantize(x, scaling), scaling, x.dtype)


def differences(actual: torch.Tensor, expected: torch.Tensor) -> int:
    """How many elements differ in their bits. Wide NaNs are all alike."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(
            f"got {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}"
        )
    actual, expected = actual.cpu(), expected.cpu()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    differ = actual.view(bits) != expected.view(bits)
    if actual.element_size() > 1:
        differ &= ~(actual.isnan() & expected.isnan())
    return int(differ.sum())
