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
    if hasattr(shard, "trigger_wait"):
        shard = shard.trigger_wait()
    return unwrap(shard)


def set_local(dtensor: Any, local: torch.Tensor) -> None:  # noqa: ANN401
    """Unlike from_local(), it leaves an offloaded tensor on its device."""
    dtensor._local_tensor = local
