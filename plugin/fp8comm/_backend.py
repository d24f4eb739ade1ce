"""Builds the two sides of backend "fp8", and finds it in a group, by c10d's private names."""

import copy
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions
from torch.distributed import distributed_c10d as c10d

from fp8comm import _C

if dist.is_nccl_available():
    _C.convert_backend_to(dist.ProcessGroupNCCL)


def make_gloo(
    store: Store, rank: int, size: int, global_ranks: list[int], name: str, timeout: timedelta
) -> dist.ProcessGroupGloo:
    """The extension calls this by name, for new groups and for those that it splits off."""
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    gloo.options.global_ranks_in_group = global_ranks
    gloo.options.group_name = c10d.GroupName(name)
    return gloo


def _split_source(group: _DistributedBackendOptions) -> object:
    """The backend on which the ranks outside this group are calling perform_nocolor_split."""
    if hasattr(group, "split_from"):
        return group.split_from
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None:
        return None
    # Its signature differs in the versions that take the branch above.
    find: Any = c10d._get_split_source
    return find(world)


def _nccl_options(group: _DistributedBackendOptions, given: object) -> Any:  # noqa: ANN401
    # One object may be given for many groups, and NCCL keeps a reference to it.
    options: Any = dist.ProcessGroupNCCL.Options() if given is None else copy.copy(given)
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_name = group.group_id
    source = _split_source(group)
    if isinstance(source, _C.Backend):
        source = source._nccl
    if isinstance(source, dist.ProcessGroupNCCL):
        options.split_from = source
        options.split_color = c10d._process_group_color(group.global_ranks_in_group)
    return options


def create(group: _DistributedBackendOptions, options: object) -> _C.Backend:
    has_nccl = dist.is_nccl_available()
    if options is not None and not (
        has_nccl and isinstance(options, dist.ProcessGroupNCCL.Options)
    ):
        raise TypeError(
            f'backend "fp8": pg_options is a {type(options).__name__}; '
            "it takes ProcessGroupNCCL.Options or None"
        )
    rank, size = group.group_rank, group.group_size
    nccl = None
    if has_nccl and torch.cuda.is_available():
        store = PrefixStore("nccl", group.store)
        nccl = dist.ProcessGroupNCCL(store, rank, size, _nccl_options(group, options))
    return _C.make_backend(
        group.store, rank, size, group.global_ranks_in_group, group.group_id, group.timeout, nccl
    )


def backend_of(group: dist.ProcessGroup) -> _C.Backend | None:
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, _C.Backend):
            return backend
    return None


def any_group_is_ours() -> bool:
    return any(backend_of(group) is not None for group in c10d._world.pg_map)
