"""Hands a unit's weights to torchao's Float8Linear."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8comm._compat import torchao
from fp8comm._compat.fsdp.parameter import Parameter
from fp8comm._routing import RecipeChoice

# cuBLAS and compiled kernels expect each scale at a multiple of 16 bytes.
_SCALE_STRIDE = 4


def _multiplies_with(linear: Any, choice: RecipeChoice) -> bool:  # noqa: ANN401
    if not torchao.is_linear(linear):
        return False
    config, recipe = linear.config, choice.kept
    if choice.is_auto and config.round_scales_to_power_of_2 != recipe.pow2:
        return False
    casts = (config.cast_config_weight, config.cast_config_weight_for_grad_input)
    return all(torchao.has_one_scale(cast) and cast.target_dtype == recipe.dtype for cast in casts)


def multiplies_in_fp8(parameter: Parameter, choice: RecipeChoice) -> bool:
    """Whether every module that holds it would cast it just as `choice` does."""
    return choice.kept.scaling == "tensor" and all(
        name == "weight" and _multiplies_with(module, choice) for module, name in parameter.holders
    )


class Scales:
    """The encoding scales of a unit's Float8Linear weights. Resharding does not free them.

    They are rewritten in place, as the codes are, so that what autograd has saved of a weight never
    pairs one unshard's codes with another's scale.
    """

    def __init__(self, slots: Sequence[int], device: torch.device) -> None:
        self._table = torch.ones(max(slots) + 1, _SCALE_STRIDE, dtype=torch.float32, device=device)
        # Through .data, so that a write does not bump the version of what autograd has saved.
        self.values = self._table.data[:, 0]

    def weight(self, parameter: Parameter, slot: int, codes: torch.Tensor) -> torch.Tensor:
        scale, mm_config = self._table[slot, 0].detach(), parameter.holders[0][0].linear_mm_config
        return torchao.operand(codes, scale, parameter.unsharded_dtype, mm_config, "WEIGHT")
