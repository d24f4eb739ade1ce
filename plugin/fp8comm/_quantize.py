import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._recipe import Recipe, as_recipe
from fp8comm._scaled_tensor import ScaledTensor, allocate

_LARGEST = torch.finfo(torch.float32).max


def _per_group(amax: torch.Tensor | float, scale: torch.Tensor) -> torch.Tensor:
    if isinstance(amax, int | float):
        if not 0 <= amax <= _LARGEST:
            raise ValueError(f"quantize: amax is {amax}; it takes a finite fp32 of at least 0")
        return scale.new_full(scale.shape, amax, dtype=torch.float32)
    check_tensor("quantize: amax", amax)
    check_wide("quantize: the dtype of amax", amax.dtype)
    if amax.device != scale.device:
        raise ValueError(f"quantize: amax is on {amax.device} and x on {scale.device}")
    if amax.shape != scale.shape:
        if amax.numel() != 1:
            raise ValueError(
                f"quantize: amax has shape {list(amax.shape)}; "
                f"it takes one value, or the scales' shape, {list(scale.shape)}"
            )
        amax = amax.reshape(()).expand(scale.shape)
    return amax.float().contiguous()


def quantize(
    x: torch.Tensor, recipe: Recipe | str = "block", *, amax: torch.Tensor | float | None = None
) -> ScaledTensor:
    """Casts fp32, bf16 or fp16 to FP8, on the current stream. CPU and GPU give the same bits.

    `amax` stands in for each group's largest magnitude: one value for all, or a tensor with the
    scales' shape. Finite values beyond it saturate.
    """
    check_tensor("quantize: x", x)
    check_wide("quantize: the dtype of x", x.dtype)
    output, parts = allocate(x, x.shape, as_recipe("quantize", recipe))
    _C.quantize(parts, x.contiguous(), None if amax is None else _per_group(amax, output.scale))
    return output
