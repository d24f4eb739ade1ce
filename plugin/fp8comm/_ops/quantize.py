import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define
from fp8comm._recipe import Recipe, as_recipe, name_of, native, recipe_named, scale_shape
from fp8comm._scaled_tensor import ScaledTensor, allocate, wrap

_LARGEST = torch.finfo(torch.float32).max


def _per_group(amax: torch.Tensor | float, x: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    shape = scale_shape(x.shape, recipe)
    if isinstance(amax, (int, float)):
        if not 0 <= amax <= _LARGEST:
            raise ValueError(f"quantize: amax is {amax}; it takes a finite fp32 of at least 0")
        return x.new_full(shape, amax, dtype=torch.float32)
    check_tensor("quantize: amax", amax)
    check_wide("quantize: the dtype of amax", amax.dtype)
    if amax.device != x.device:
        raise ValueError(f"quantize: amax is on {amax.device} and x on {x.device}")
    if list(amax.shape) != shape:
        if amax.numel() != 1:
            raise ValueError(
                f"quantize: amax has shape {list(amax.shape)}; "
                f"it takes one value, or the scales' shape, {shape}"
            )
        amax = amax.reshape(()).expand(shape)
    return amax.float()


def _quantize(x: torch.Tensor, recipe: Recipe, amax: torch.Tensor | None) -> ScaledTensor:
    output = allocate(x, x.shape, recipe)
    parts = output.data, output.scale, native(recipe)
    _C.quantize(parts, x, None if amax is None else amax.contiguous())
    return output


def _kernel(x: torch.Tensor, recipe: str, amax: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    output = _quantize(x, recipe_named(recipe), amax)
    return output.data, output.scale


def _fake(x: torch.Tensor, recipe: str, amax: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
    output = allocate(x, x.shape, recipe_named(recipe))
    return output.data, output.scale


_SIGNATURE = "(Tensor x, str recipe, Tensor? amax) -> (Tensor, Tensor)"
_TO_NEAREST = define(f"quantize{_SIGNATURE}", _kernel, _fake)
# It advances PyTorch's generator.
_STOCHASTIC = define(f"quantize_stochastic{_SIGNATURE}", _kernel, _fake, ordered=True)


def quantize(
    x: torch.Tensor, recipe: Recipe | str = "block", *, amax: torch.Tensor | float | None = None
) -> ScaledTensor:
    """Casts fp32, bf16 or fp16 to FP8, on the current stream. CPU and GPU give the same bits.

    `amax` stands in for each group's largest magnitude: one value for all, or a tensor with the
    scales' shape. Finite values beyond it saturate.
    """
    check_tensor("quantize: x", x)
    check_wide("quantize: the dtype of x", x.dtype)
    recipe = as_recipe("quantize", recipe)
    per_group = None if amax is None else _per_group(amax, x, recipe)
    if not is_traced():
        return _quantize(x, recipe, per_group)
    data, scale = (_STOCHASTIC if recipe.stochastic else _TO_NEAREST)(x, name_of(recipe), per_group)
    return wrap(data, scale, recipe)
