"""The local tensor of a DTensor, without to_local() and from_local(), which are slow."""

from typing import Any

import torch


def local_of(value: Any) -> Any:  # noqa: ANN401
    """What a DTensor holds, or else the argument."""
    return getattr(value, "_local_tensor", value)


def set_local(dtensor: Any, local: torch.Tensor) -> None:  # noqa: ANN401
    """Unlike from_local(), it leaves an offloaded tensor on its device."""
    dtensor._local_tensor = local
