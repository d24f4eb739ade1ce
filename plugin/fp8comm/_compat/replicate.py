"""The private state of torch.distributed._composable.replicate(), which is built on DDP."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm._groups import resolve

_MODULE = "torch.distributed._composable.replicate"
_DEFAULT_BUCKET_MB = 25


def is_ddp_replicated(module: nn.Module) -> bool:
    source = sys.modules.get(_MODULE)
    return source is not None and isinstance(module, source.DDP)


class Replicated:
    """A module that was given to replicate(). Its first forward builds a hidden DDP wrapper."""

    def __init__(self, module: nn.Module) -> None:
        self._state: Any = sys.modules[_MODULE].replicate.state(module)
        self.wrapper: DistributedDataParallel | None = getattr(self._state, "_ddp", None)

    @property
    def group(self) -> dist.ProcessGroup:
        if self.wrapper is not None:
            return resolve("ddp.enable", self.wrapper.process_group)
        options = self._state._init_kwargs
        mesh = options.get("device_mesh")
        return resolve(
            "ddp.enable", options.get("process_group") if mesh is None else mesh.get_group()
        )

    @property
    def bucket_bytes(self) -> int:
        """The cap of the wrapper's largest bucket."""
        if self.wrapper is not None:
            return self.wrapper.bucket_bytes_cap
        options = self._state._init_kwargs
        caps = options.get("bucket_cap_mb_list") or [options.get("bucket_cap_mb")]
        return int(max(_DEFAULT_BUCKET_MB if cap is None else cap for cap in caps) * 2**20)

    @property
    def queued_hook_name(self) -> str | None:
        """That of a communication hook which the first forward will register."""
        for args, kwargs in self._state._comm_hook_args if self.wrapper is None else ():
            hook = kwargs["hook"] if "hook" in kwargs else args[1]
            return str(getattr(hook, "__qualname__", hook))
        return None

    def named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        """Those that the wrapper has, or would get now. A tied one comes once for each module."""
        state = self._state
        if self.wrapper is None:
            module, ignored_modules = state._init_args
            sharded = filter(sys.modules[_MODULE]._is_fully_sharded, module.modules())
            ignored = {p for other in (*ignored_modules, *sharded) for p in other.parameters()}
            state = type(state)()
            state._collect_params(module, ignored_modules, ignored)
        return list(zip(state._param_names, state._param_list, strict=True))

    def when_built(self, callback: Callable[[], None]) -> None:
        """Has the first forward call it, untraced, once there is a wrapper. The last call wins."""
        state = self._state

        def register_comm_hook() -> None:
            type(state).register_comm_hook(state)
            callback()

        state.register_comm_hook = register_comm_hook
