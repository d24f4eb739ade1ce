"""Looks up process groups, and backend "fp8" within them."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import distributed_c10d as c10d

from fp8comm import _C


def group_named(name: Any) -> dist.ProcessGroup:  # noqa: ANN401
    return _resolve_process_group(name)


def backend_of(group: dist.ProcessGroup) -> _C.Backend | None:
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, _C.Backend):
            return backend
    return None


def runs_on_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    if device.type != "cuda" or torch.device("cuda") not in group._device_types:
        return False
    name: str = group._get_backend(device).name()  # type: ignore[attr-defined, unused-ignore]
    return name == "fp8" or name.startswith("nccl")


def global_ranks(group: dist.ProcessGroup) -> list[int]:
    """Empty for a group that was made without torch.distributed's functions."""
    return list(c10d._world.pg_group_ranks.get(group, ()))


def any_group_is_ours() -> bool:
    return any(backend_of(group) is not None for group in c10d._world.pg_map)
