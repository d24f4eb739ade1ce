"""This rank's memory within a parameter, its gradient or its state."""

from typing import Any

import torch
from torch import nn

from fp8comm._torchao import unwrap

PLAIN = (nn.Parameter, torch.Tensor)


def placements(tensor: torch.Tensor) -> object:
    """None unless it is a DTensor."""
    return getattr(tensor, "placements", None)


def local(tensor: Any) -> torch.Tensor:  # noqa: ANN401
    # to_local() takes longer than all the rest of a step's work on a parameter.
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    if type(shard) in PLAIN:
        return shard
    # The result of a functional collective.
    if hasattr(shard, "trigger_wait"):
        shard = shard.trigger_wait()
    shard = unwrap(shard)
    if type(shard).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"AdamW: it was given a {type(shard).__name__}; it takes plain or DTensors")
    return shard


def local_gradient(parameter: Any, gradient: Any) -> torch.Tensor:  # noqa: ANN401
    """Collective where they are placed differently, as for a norm under sequence parallelism."""
    wanted = placements(parameter)
    if placements(gradient) != wanted:
        gradient = gradient.redistribute(placements=wanted)
    return local(gradient)


def zeros(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With its shape and placement, and contiguous."""
    return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)
