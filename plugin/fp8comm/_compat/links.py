"""Makes the NCCL backends of a group's links, and ends them with their group."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as NativeBackend
from torch._C._distributed_c10d import Store

from fp8comm import _C
from fp8comm._compat.backend import is_new_nccl

# PyTorch has no name for ncclConfig_t::nChannelsPerNetPeer. NCCL only ever appends to that struct,
# which holds its own version.
_VERSION_OFFSET, _PER_NET_PEER_OFFSET, _PER_NET_PEER_SINCE = 12, 72, 22800


def _ask_for_channels(config: Any, least: int, most: int, per_net_peer: int) -> None:  # noqa: ANN401
    # Unset fields are negative. A limit that the user has set for the group holds for its links.
    config.max_ctas = min(most, config.max_ctas) if config.max_ctas > 0 else most
    config.min_ctas = min(least, config.max_ctas)
    start = config.unsafe_get_ptr()
    if ctypes.c_uint.from_address(start + _VERSION_OFFSET).value >= _PER_NET_PEER_SINCE:
        ctypes.c_int.from_address(start + _PER_NET_PEER_OFFSET).value = per_net_peer


def _end_links(group: dist.ProcessGroup, aborts: bool) -> None:
    if torch.device("cuda") in group._device_types:
        _C.end_nccl_links(group._get_backend(torch.device("cuda")), aborts)


@functools.cache
def _end_links_with_their_groups() -> None:
    """PyTorch's NCCL backend tells no one of its end, and an abort must release the links too."""
    groups: Any = dist.ProcessGroup
    own_abort, own_shutdown = groups.abort, groups.shutdown

    # For a subclass, pybind11 takes these for overrides. It tells from the calling function's name
    # and first argument that it must not call them again.
    def abort(self: dist.ProcessGroup) -> None:
        _end_links(self, aborts=True)
        own_abort(self)

    def shutdown(self: dist.ProcessGroup) -> None:
        _end_links(self, aborts=False)
        own_shutdown(self)

    groups.abort = functools.wraps(own_abort)(abort)
    groups.shutdown = functools.wraps(own_shutdown)(shutdown)


def make_link(
    store: Store,
    rank: int,
    global_ranks: list[int],
    name: str,
    given: Any,  # noqa: ANN401
    device: torch.device,
    *channels: int,
) -> NativeBackend:
    """The extension calls this by name. `given` are the options of the group's own backend."""
    _end_links_with_their_groups()
    options: Any = dist.ProcessGroupNCCL.Options()
    # Not a copy, which would also split the link off the communicator that its group came from.
    for field in ("is_high_priority_stream", "config", "encryption_psk"):
        if hasattr(given, field) and hasattr(options, field):
            setattr(options, field, getattr(given, field))
    _ask_for_channels(options.config, *channels)
    options.global_ranks_in_group = global_ranks
    options.group_name, options._timeout = name, given._timeout
    # The new backend connects in its constructor, and the old one at its first call.
    bound = [device] if is_new_nccl(dist.ProcessGroupNCCL) else []
    make: Callable[..., NativeBackend] = dist.ProcessGroupNCCL
    return make(store, rank, len(global_ranks), options, *bound)
