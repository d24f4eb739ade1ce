"""Makes backend "fp8", and the Gloo and NCCL backends that it wraps."""

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as NativeBackend
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions
from torch.distributed import distributed_c10d as c10d

from fp8comm import _C

if dist.is_nccl_available():
    _C.convert_backend_to(dist.ProcessGroupNCCL)


def _pairwise_gloo_options(timeout: timedelta) -> Any:  # noqa: ANN401
    """On the network that Gloo would choose, but two ranks connect when they first talk."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        options._devices = [gloo.create_device(interface=interface, lazy_init=True)]
    else:
        options._devices = [gloo.create_default_device(lazy_init=True)]
    options._timeout, options._threads = timeout, 1
    return options


def make_gloo(
    store: Store,
    rank: int,
    size: int,
    global_ranks: list[int],
    name: str,
    timeout: timedelta,
    pairwise: bool,
) -> dist.ProcessGroupGloo:
    """The extension calls this by name."""
    try:
        if pairwise:
            gloo = dist.ProcessGroupGloo(store, rank, size, _pairwise_gloo_options(timeout))
        else:
            gloo = dist.ProcessGroupGloo(store, rank, size, timeout=timeout)
    except RuntimeError as error:
        raise dist.DistBackendError(
            f'backend "fp8": rank {rank} of {size} could not connect Gloo, which carries CPU '
            "tensors; a rank is missing, or GLOO_SOCKET_IFNAME must name a network that all "
            f"share: {error}"
        ) from error
    gloo.options.global_ranks_in_group = global_ranks
    gloo.options.group_name = c10d.GroupName(name)
    return gloo


def is_new_nccl(backend_class: type) -> bool:
    """Whether it is the NCCL backend that PyTorch rewrote, and calls "nccl2"."""
    return backend_class is getattr(c10d, "ProcessGroupNCCL2", None)


def _nccl_options(given: object, global_ranks: list[int], name: str, timeout: timedelta) -> Any:  # noqa: ANN401
    # One object may be given for many groups, and NCCL keeps a reference to it.
    options: Any = dist.ProcessGroupNCCL.Options() if given is None else copy.copy(given)
    options._timeout = timeout
    options.global_ranks_in_group = global_ranks
    options.group_name = name
    return options


def _unbound_nccl(store: Store, rank: int, size: int, options: Any) -> NativeBackend:  # noqa: ANN401
    """It starts nothing until its first call, and then serves that call's device."""
    if not is_new_nccl(dist.ProcessGroupNCCL):
        return dist.ProcessGroupNCCL(store, rank, size, options)
    options.lazy_init = True
    # For calls that name no device, the guess that "nccl" makes.
    device = None
    if "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
    # In this variant, a first send does not wait for the ranks that have no part in it.
    lazy: Callable[..., NativeBackend] = vars(c10d)["ProcessGroupNCCLLazy"]
    return lazy(store, rank, size, options, device)


def make_nccl(
    store: Store,
    rank: int,
    size: int,
    global_ranks: list[int],
    name: str,
    timeout: timedelta,
    options: object,
) -> NativeBackend:
    """The extension calls this by name, to split a group that is bound to no GPU."""
    _check_options(options)
    own = _nccl_options(options, global_ranks, name, timeout)
    return _unbound_nccl(PrefixStore("nccl", store), rank, size, own)


def _split_source(group: _DistributedBackendOptions) -> Any:  # noqa: ANN401
    """The backend on which the ranks outside this group are calling perform_nocolor_split."""
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None or world.bound_device_id.type != "cuda":
        return None
    # Its signature differs in the versions that name the source themselves.
    find: Any = c10d._get_split_source
    source = group.split_from if hasattr(group, "split_from") else find(world)
    return source._nccl if isinstance(source, _C.Backend) else source


def _nccl_side(group: _DistributedBackendOptions, given: object) -> NativeBackend:
    store, rank, size = PrefixStore("nccl", group.store), group.group_rank, group.group_size
    global_ranks = group.global_ranks_in_group
    options = _nccl_options(given, global_ranks, group.group_id, group.timeout)
    if hasattr(group, "group_desc"):
        options.group_desc = group.group_desc
    source = _split_source(group)
    if is_new_nccl(type(source)):
        # It ignores options.split_from.
        return cast(NativeBackend, source.split(store, global_ranks, options))
    if isinstance(source, dist.ProcessGroupNCCL):
        options.split_from = source
        options.split_color = c10d._process_group_color(global_ranks)
    owner = getattr(group, "process_group", None)
    device = None if owner is None else owner.bound_device_id
    if is_new_nccl(dist.ProcessGroupNCCL) and device is not None and device.type == "cuda":
        # It connects in its constructor. The old one waits for PyTorch to name the device.
        bound: Callable[..., NativeBackend] = dist.ProcessGroupNCCL
        return bound(store, rank, size, options, device)
    return _unbound_nccl(store, rank, size, options)


def _check_options(options: object) -> None:
    if options is not None and not (
        dist.is_nccl_available() and isinstance(options, dist.ProcessGroupNCCL.Options)
    ):
        raise TypeError(
            f'backend "fp8": pg_options is a {type(options).__name__}; '
            "it takes ProcessGroupNCCL.Options or None"
        )


def create(group: _DistributedBackendOptions, options: object) -> _C.Backend:
    _check_options(options)
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    return _C.make_backend(
        group.store,
        group.group_rank,
        group.group_size,
        group.global_ranks_in_group,
        group.group_id,
        group.timeout,
        _nccl_side(group, options) if has_nccl else None,
    )
