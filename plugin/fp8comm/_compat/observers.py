"""The patches by which FP8COMM_ENABLE learns what a program does. None changes a result."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch._C._autograd import _get_sequence_nr
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from fp8comm._compat.after_import import after_import
from fp8comm._compat.fsdp.versions import first_attribute, private_module
from fp8comm._compat.tracing import disable_dynamo

# Importing it takes a second, which launchers and the workers of a DataLoader need not spend.
_FSDP = "torch.distributed.fsdp"


def _before(owner: object, name: str, observer: Callable[[Any], None]) -> None:
    """Shows `observer` the first argument of each call of a function or a method."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def observed(first: object, /, *args: object, **kwargs: object) -> object:
        observer(first)
        return stock(first, *args, **kwargs)

    setattr(owner, name, observed)


def _before_first_training(observer: Callable[[DistributedDataParallel], None]) -> None:
    """Puts DDP's lazy set-up off until a forward with gradients, and shows `observer` that wrapper.

    One rank may evaluate a model alone, where enable would wait for the others. The set-up serves
    only backward, and each forward calls it until it has run.
    """
    initialize: Callable[[DistributedDataParallel], None] = DistributedDataParallel._lazy_init

    @functools.wraps(initialize)
    def with_gradients(wrapper: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            observer(wrapper)
            initialize(wrapper)

    DistributedDataParallel._lazy_init = with_gradients  # type: ignore[method-assign]


def before_first_forward(observer: Callable[[nn.Module], None]) -> None:
    """Shows it each root of FSDP2 and each DistributedDataParallel, at least once."""

    def observe_state(state: Any) -> None:  # noqa: ANN401
        if first_attribute(state, "_is_root") is None:
            observer(first_attribute(state, "_modules")[0])

    # A compiled model reaches it with Dynamo switched on.
    @disable_dynamo
    def observe_wrapper(wrapper: DistributedDataParallel) -> None:
        observer(wrapper)

    def patch_fsdp(_: ModuleType) -> None:
        state_class = first_attribute(private_module("_fsdp_state"), "FSDPState")
        first_attribute(state_class, "_lazy_init")
        _before(state_class, "_lazy_init", observe_state)

    after_import(_FSDP, patch_fsdp)
    _before_first_training(observe_wrapper)
    # Under join, a rank without inputs runs no forward, but takes part in every reduction.
    _before(DistributedDataParallel, "join_hook", observe_wrapper)


def before_comm_hook(observer: Callable[[DistributedDataParallel], None]) -> None:
    for name in ("register_comm_hook", "_register_builtin_comm_hook"):
        _before(DistributedDataParallel, name, observer)


def on_fsdp1(observer: Callable[[], None]) -> None:
    def patch(fsdp: ModuleType) -> None:
        _before(fsdp.FullyShardedDataParallel, "__init__", lambda _: observer())

    after_import(_FSDP, patch)


def on_default_group(observer: Callable[[int], None]) -> None:
    """Tells it this process's rank whenever init_process_group has made a group."""

    def observe(group: distributed_c10d.ProcessGroup | None) -> None:
        if isinstance(group, distributed_c10d.ProcessGroup):
            observer(group.rank())

    _before(distributed_c10d, "_update_default_pg", observe)


def running_modules() -> list[nn.Module]:
    """The modules that this thread is within a call of, the outermost first."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        # Reading the locals of other frames would keep them alive for as long as those run.
        if frame.f_code.co_name == "_call_impl":
            modules.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return [module for module in reversed(modules) if isinstance(module, nn.Module)]


def has_used_autograd() -> bool:
    """Whether this thread has run any operator that needs a gradient."""
    return _get_sequence_nr() > 0
