"""What fp8comm knows of torchao. It is never imported here: a model that uses it has done so."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from fp8comm._recipe import Recipe
from fp8comm.fsdp._internals import Parameter

# cuBLAS and compiled kernels expect each scale at a multiple of 16 bytes.
_SCALE_STRIDE = 4
_SMALLEST_AMAX = 1e-12
_SIGN_AND_EXPONENT = -(1 << 23)


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"torchao.float8.{module}"), name, ()))


def is_wrapped(weight: torch.Tensor) -> bool:
    """Whether it is of the subclass that torchao's own FP8 all-gather needs."""
    return _is_a(weight, "fsdp_utils", "WeightWithDynamicFloat8CastTensor")


def unwrap(weight: Any) -> torch.Tensor:  # noqa: ANN401
    plain: torch.Tensor = weight._tensor if is_wrapped(weight) else weight
    return plain


def _multiplies_with(linear: Any, recipe: Recipe) -> bool:  # noqa: ANN401
    if not _is_a(linear, "float8_linear", "Float8Linear"):
        return False
    casts = (linear.config.cast_config_weight, linear.config.cast_config_weight_for_grad_input)
    return all(
        (cast.scaling_type.name, cast.scaling_granularity.name, cast.target_dtype)
        == ("DYNAMIC", "TENSORWISE", recipe.dtype)
        for cast in casts
    )


def takes_codes(parameter: Parameter, recipe: Recipe) -> bool:
    """Whether every module that holds it would cast it just as `recipe` does."""
    return recipe.scaling == "tensor" and all(
        name == "weight" and _multiplies_with(module, recipe) for module, name in parameter.holders
    )


class Scales:
    """The encoding scales of a unit's Float8Linear weights. Reshard does not own their memory.

    They are rewritten in place, as the codes are, so that what autograd has saved of a weight never
    pairs one unshard's codes with another's scale.
    """

    def __init__(self, slots: Sequence[int], recipe: Recipe, device: torch.device) -> None:
        largest = torch.finfo(recipe.dtype).max
        self._count, self._pow2 = max(slots) + 1, recipe.pow2
        self._largest = torch.full((), largest, dtype=torch.float32, device=device)
        self._ceiling = largest / _SMALLEST_AMAX
        self._table = torch.ones(self._count, _SCALE_STRIDE, dtype=torch.float32, device=device)
        # Through .data, so that a write does not bump the version of what autograd has saved.
        self._scales = self._table.data[:, 0]

    def update(self, magnitudes: torch.Tensor) -> None:
        # A quotient that is clamped afterwards has the bits of one whose divisor was, in fp64.
        torch.div(self._largest, magnitudes[: self._count], out=self._scales)
        self._scales.clamp_(max=self._ceiling)
        if self._pow2:
            self._scales.view(torch.int32).bitwise_and_(_SIGN_AND_EXPONENT)

    def weight(self, parameter: Parameter, slot: int, codes: torch.Tensor) -> torch.Tensor:
        ao = sys.modules["torchao.float8.float8_training_tensor"]
        weight: torch.Tensor = ao.Float8TrainingTensor(
            codes,
            self._table[slot, 0].detach(),
            parameter.unsharded_dtype,
            parameter.holders[0][0].linear_mm_config,
            ao.GemmInputRole.WEIGHT,
        )
        return weight
