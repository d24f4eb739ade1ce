"""The local tensor of a DTensor, without to_local() and from_local(), which are slow."""

from typing import Any

import torch

from fp8comm._compat.torchao import unwrap

PLAIN = (torch.nn.Parameter, torch.Tensor)


def local_of(value: Any) -> Any:  # noqa: ANN401
    """What a DTensor holds, or else the argument."""
    return getattr(value, "_local_tensor", value)


def unwrapped_local(tensor: torch.Tensor) -> torch.Tensor:
    """Like local_of(), but it also waits for a result in flight, and drops torchao's wrapper."""
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    if type(shard) in PLAIN:
        return shard
    return unwrap(waited(shard))


def is_plain_or_pending(tensor: torch.Tensor) -> bool:
    """Whether waited() makes a plain tensor of it."""
    return type(tensor) in PLAIN or hasattr(tensor, "trigger_wait")


def waited(tensor: Any) -> torch.Tensor:  # noqa: ANN401
    """The result of a collective in flight, or else the argument. Autograd does not follow it."""
    result: torch.Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return result


def set_local(dtensor: Any, local: torch.Tensor) -> None:  # noqa: ANN401
    """Unlike from_local(), it leaves an offloaded tensor on its device."""
    dtensor._local_tensor = local
