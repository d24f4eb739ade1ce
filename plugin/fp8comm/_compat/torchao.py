"""What fp8comm knows of torchao. It is never imported here: a model that uses it has done so."""

import sys
from typing import Any

import torch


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
    """Whether a CastConfig takes one dynamic scale for the whole tensor."""
    return (cast.scaling_type.name, cast.scaling_granularity.name) == ("DYNAMIC", "TENSORWISE")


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
