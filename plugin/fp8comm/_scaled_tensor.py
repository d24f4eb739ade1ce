import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor, check_wide
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define
from fp8comm._recipe import (
    Recipe,
    as_recipe,
    code_dtype,
    name_of,
    native,
    recipe_named,
    scale_dtype,
    scale_shape,
)

Parts = tuple[torch.Tensor, torch.Tensor, _C.Recipe]


class ScaledTensor:
    """FP8 codes, and the multipliers that decode them. Checks shapes and copies nothing."""

    __slots__ = ("_data", "_recipe", "_scale")

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, recipe: Recipe | str) -> None:
        recipe = as_recipe("ScaledTensor", recipe)
        check_tensor("ScaledTensor: data", data)
        check_tensor("ScaledTensor: scale", scale)
        if data.dtype != code_dtype(recipe):
            raise TypeError(f"ScaledTensor: data is {data.dtype}; the recipe has {recipe.dtype}")
        if scale.dtype != scale_dtype(recipe):
            raise TypeError(
                f"ScaledTensor: scale is {scale.dtype}; "
                f"'{recipe.scaling}' takes {scale_dtype(recipe)}"
            )
        shape = scale_shape(data.shape, recipe)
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
        check_parts("dequantize", self)
        if not is_traced():
            return _dequantize(self._data, self._scale, self._recipe, dtype)
        output: torch.Tensor = _DEQUANTIZE(self._data, self._scale, name_of(self._recipe), dtype)
        return output

    def __getstate__(self) -> dict[str, object]:
        return {"data": self._data, "scale": self._scale, "recipe": self._recipe}

    @torch.no_grad()
    def __setstate__(self, state: Any) -> None:  # noqa: ANN401
        # Release 0.1 saved the slots, as (None, {"_data": ...}).
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
            state = {str(name).removeprefix("_"): value for name, value in state[1].items()}
        if not isinstance(state, dict) or state.keys() != {"data", "scale", "recipe"}:
            found = list(state) if isinstance(state, dict) else f"a {type(state).__name__}"
            raise ValueError(
                f"ScaledTensor: a saved one holds {found}; it takes data, scale and recipe"
            )
        # Unpickling a recipe skips its checks.
        recipe = dataclasses.replace(as_recipe("ScaledTensor", state["recipe"]))
        ScaledTensor.__init__(self, state["data"], state["scale"], recipe)

    def __repr__(self) -> str:
        shape, device = list(self._data.shape), self._data.device
        return f"ScaledTensor(shape={shape}, device={device}, recipe={self._recipe})"


def _dequantize(
    data: torch.Tensor, scale: torch.Tensor, recipe: Recipe, dtype: torch.dtype
) -> torch.Tensor:
    output = data.new_empty(data.shape, dtype=dtype)
    _C.dequantize(output, (data, scale, native(recipe)))
    return output


_DEQUANTIZE = define(
    "dequantize(Tensor data, Tensor scale, str recipe, ScalarType dtype) -> Tensor",
    lambda data, scale, recipe, dtype: _dequantize(data, scale, recipe_named(recipe), dtype),
    lambda data, scale, recipe, dtype: data.new_empty(data.shape, dtype=dtype),
)


def check_parts(operation: str, x: ScaledTensor) -> None:
    # A ScaledTensor made under no_grad may be used outside it.
    if x._data.requires_grad or x._scale.requires_grad:
        check_tensor(f"{operation}: data", x._data)
        check_tensor(f"{operation}: scale", x._scale)


def wrap(data: torch.Tensor, scale: torch.Tensor, recipe: Recipe) -> ScaledTensor:
    """For an output, which is right by construction and so skips the checks."""
    output = object.__new__(ScaledTensor)
    output._data, output._scale, output._recipe = data, scale, recipe
    return output


def allocate(like: torch.Tensor, shape: Sequence[int], recipe: Recipe) -> ScaledTensor:
    """An output on the device of `like`."""
    scale = like.new_empty(scale_shape(shape, recipe), dtype=scale_dtype(recipe))
    return wrap(like.new_empty(shape, dtype=code_dtype(recipe)), scale, recipe)
