"""What fp8comm knows of torchao. It is never imported here: a model that uses it has done so."""

import sys
from typing import Any

import torch

from fp8comm._recipe import Recipe

_SMALLEST_AMAX = 1e-12
_SIGN_AND_EXPONENT = -(1 << 23)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"torchao.float8.{module}"), name, ()))


def is_linear(module: object) -> bool:
    return _is_a(module, "float8_linear", "Float8Linear")


def is_wrapped(weight: torch.Tensor) -> bool:
    """Whether it is of the subclass that torchao's own FP8 all-gather needs."""
    return _is_a(weight, "fsdp_utils", "WeightWithDynamicFloat8CastTensor")


def unwrap(weight: Any) -> torch.Tensor:  # noqa: ANN401
    plain: torch.Tensor = weight._tensor if is_wrapped(weight) else weight
    return plain


def has_one_scale(cast: Any) -> bool:  # noqa: ANN401
    """Of a CastConfig."""
    return (cast.scaling_type.name, cast.scaling_granularity.name) == ("DYNAMIC", "TENSORWISE")


class ScaleRule:
    """torchao keeps the scale that encodes, which the inverse of fp8comm's can miss by a bit."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        largest = torch.finfo(recipe.dtype).max
        self._largest = torch.full((), largest, dtype=torch.float32, device=device)
        self._ceiling, self._pow2 = largest / _SMALLEST_AMAX, recipe.pow2

    def write(self, scales: torch.Tensor, magnitudes: torch.Tensor) -> None:
        # A quotient that is clamped afterwards has the bits of one whose divisor was, in fp64.
        torch.div(self._largest, magnitudes, out=scales)
        scales.clamp_(max=self._ceiling)
        if self._pow2:
            scales.view(torch.int32).bitwise_and_(_SIGN_AND_EXPONENT)


def operand(
    codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, mm_config: object, role: str
) -> torch.Tensor:
    """What a Float8Linear multiplies without a cast. `role` is "INPUT" or "WEIGHT"."""
    ao = sys.modules["torchao.float8.float8_training_tensor"]
    tensor: torch.Tensor = ao.Float8TrainingTensor(
        codes, scale, dtype, mm_config, ao.GemmInputRole[role]
    )
    return tensor


def parts_of(tensor: Any) -> tuple[torch.Tensor, torch.Tensor] | None:  # noqa: ANN401
    """The codes and the encoding scale, if it is such an operand."""
    is_operand = _is_a(tensor, "float8_training_tensor", "Float8TrainingTensor")
    return (tensor._data, tensor._scale) if is_operand else None
