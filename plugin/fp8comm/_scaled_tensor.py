from collections.abc import Sequence

import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._recipe import Recipe, as_recipe, native, scale_dtype

Parts = tuple[torch.Tensor, torch.Tensor, _C.Recipe]


class ScaledTensor:
    """FP8 codes, and the multipliers that decode them. Checks shapes and copies nothing."""

    __slots__ = ("_data", "_recipe", "_scale")

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, recipe: Recipe | str) -> None:
        recipe = as_recipe("ScaledTensor", recipe)
        check_tensor("ScaledTensor: data", data)
        check_tensor("ScaledTensor: scale", scale)
        if data.dtype != recipe.dtype:
            raise TypeError(f"ScaledTensor: data is {data.dtype}; the recipe has {recipe.dtype}")
        if scale.dtype != scale_dtype(recipe):
            raise TypeError(
                f"ScaledTensor: scale is {scale.dtype}; "
                f"'{recipe.scaling}' takes {scale_dtype(recipe)}"
            )
        shape = _C.scale_shape(data.shape, native(recipe))
        if list(scale.shape) != shape:
            raise ValueError(
                f"ScaledTensor: scale has shape {list(scale.shape)}; "
                f"'{recipe.scaling}' takes {shape} for data of shape {list(data.shape)}"
            )
        if scale.device != data.device:
            raise ValueError(f"ScaledTensor: scale is on {scale.device} and data on {data.device}")
        self._data, self._scale, self._recipe = data, scale, recipe

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scale(self) -> torch.Tensor:
        return self._scale

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """A new tensor of code x scale. Finite values saturate at the largest of `dtype`."""
        check_wide("dequantize: dtype", dtype)
        output = self._data.new_empty(self._data.shape, dtype=dtype)
        _C.dequantize(output, parts("dequantize", self))
        return output

    def __repr__(self) -> str:
        shape, device = list(self._data.shape), self._data.device
        return f"ScaledTensor(shape={shape}, device={device}, recipe={self._recipe})"


def strided_parts(operation: str, x: ScaledTensor) -> Parts:
    """Its own tensors, for the calls of the extension that take any strides."""
    # A ScaledTensor made under no_grad may be used outside it.
    if x._data.requires_grad or x._scale.requires_grad:
        check_tensor(f"{operation}: data", x._data)
        check_tensor(f"{operation}: scale", x._scale)
    return x._data, x._scale, native(x._recipe)


def parts(operation: str, x: ScaledTensor) -> Parts:
    """A contiguous input, as the extension takes it."""
    data, scale, recipe = strided_parts(operation, x)
    return data.contiguous(), scale.contiguous(), recipe


def allocate(
    like: torch.Tensor, shape: Sequence[int], recipe: Recipe
) -> tuple[ScaledTensor, Parts]:
    """An output on the device of `like`. It is right by construction, and so skips the checks."""
    handle = native(recipe)
    output = ScaledTensor.__new__(ScaledTensor)
    output._scale = like.new_empty(_C.scale_shape(shape, handle), dtype=scale_dtype(recipe))
    output._data = like.new_empty(shape, dtype=recipe.dtype)
    output._recipe = recipe
    return output, (output._data, output._scale, handle)
