"""The state of autograd's engine, and of a tensor within it."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def current_backward() -> int | None:
    """A number for the backward pass that this thread is running, if it is."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    """Within backward: runs it last, even after callbacks that DDP has yet to queue."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def is_in_functorch() -> bool:
    """Whether a transform of torch.func, such as vmap, is running."""
    return torch._C._are_functorch_transforms_active()


def has_tangent(tensor: torch.Tensor) -> bool:
    """Of forward-mode differentiation."""
    # The level takes far less time to read than the tangent.
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
