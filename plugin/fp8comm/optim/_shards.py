"""This rank's memory within a parameter, its gradient or its state."""

from typing import Any

import torch

from fp8comm._compat.dtensor import set_local, unwrapped_local
from fp8comm._compat.tracing import is_fake


def placements(tensor: torch.Tensor) -> object:
    """None unless it is a DTensor."""
    return getattr(tensor, "placements", None)


def local_gradient(parameter: Any, gradient: Any) -> torch.Tensor:  # noqa: ANN401
    """Collective where they are placed differently, as for a norm under sequence parallelism."""
    wanted = placements(parameter)
    if wanted is not None and placements(gradient) != wanted:
        gradient = gradient.redistribute(placements=wanted)
    return unwrapped_local(gradient)


def placed_as(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """`shard`, within a DTensor if the parameter is one."""
    if placements(parameter) is None:
        return shard
    whole = torch.empty_like(parameter.detach(), dtype=shard.dtype)
    set_local(whole, shard)
    return whole


def is_wrapper(shard: torch.Tensor) -> bool:
    """Whether only its own operators can reach its values."""
    kind = type(shard)
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_fake(shard)


def dense(shard: torch.Tensor) -> torch.Tensor:
    """As the kernels take it: the shard itself if it is plain and contiguous, or else a copy."""
    if not is_wrapper(shard):
        return shard.contiguous()
    values = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
    values.copy_(shard)
    return values


@torch.no_grad()
def check_wrapper(parameter: torch.Tensor) -> None:
    """A step copies a wrapper subclass's values out, and the new ones in."""
    shard: Any = unwrapped_local(parameter)
    if not is_wrapper(shard):
        return
    what = f"AdamW: a parameter of shape {list(parameter.shape)} is a {type(shard).__name__}"
    names = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else []
    if sum(getattr(getattr(shard, name), "shape", None) == shard.shape for name in names) > 1:
        raise TypeError(f"{what}, which holds several tensors of that shape; it takes one")
    try:
        torch.empty_like(shard).copy_(dense(shard))
    except Exception as error:
        raise TypeError(
            f"{what}; it takes a subclass that has empty_like(), and copy_() to and from a plain "
            "tensor"
        ) from error
