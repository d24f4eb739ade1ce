"""Makes the NCCL backends of a group's links, and has them follow their group."""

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


def _owner_in(target: dist.ProcessGroup | NativeBackend) -> NativeBackend | None:
    """The backend that may have links."""
    if not isinstance(target, dist.ProcessGroup):
        return target
    cuda = torch.device("cuda")
    return target._get_backend(cuda) if cuda in target._device_types else None


def _precede(kind: type, name: str, on_owner: Callable[..., None]) -> None:
    """Has a method, where this PyTorch has it, first hand its arguments to `on_owner`."""
    if name not in vars(kind):
        return
    own = getattr(kind, name)

    def method(self: Any, *arguments: object, **named: object) -> None:  # noqa: ANN401
        if (owner := _owner_in(self)) is not None:
            on_owner(owner, *arguments, **named)
        own(self, *arguments, **named)

    # For a subclass, pybind11 takes this for an override. It tells from the calling function's name
    # and first argument that it must not call it again.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(kind, name, functools.wraps(own)(method))


def _call_links(name: str, owner: NativeBackend, *arguments: object, **named: object) -> None:
    for link in _C.nccl_links_of(owner):
        getattr(link, name)(*arguments, **named)


@functools.cache
def _make_links_follow_their_groups() -> None:
    """PyTorch's NCCL backend tells no one of its end, a suspension or a longer timeout."""
    _precede(dist.ProcessGroup, "abort", lambda owner: _C.end_nccl_links(owner, True))
    _precede(dist.ProcessGroup, "shutdown", lambda owner: _C.end_nccl_links(owner, False))
    nccl = [dist.ProcessGroupNCCL] if dist.is_nccl_available() else []
    for kind in (dist.ProcessGroup, NativeBackend, *nccl):
        for name in ("suspend", "resume", "_add_ephemeral_timeout"):
            _precede(kind, name, functools.partial(_call_links, name))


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
    _make_links_follow_their_groups()
    options: Any = dist.ProcessGroupNCCL.Options()
    # Not a copy, which would also split the link off the communicator that its group came from.
    for field in ("config", "encryption_psk"):
        if hasattr(given, field) and hasattr(options, field):
            setattr(options, field, getattr(given, field))
    _ask_for_channels(options.config, *channels)
    # A channel needs a whole SM, and would otherwise wait until the next chunk's cast has ended.
    options.is_high_priority_stream = True
    options.global_ranks_in_group = global_ranks
    options.group_name, options._timeout = name, given._timeout
    # The new backend connects in its constructor, and the old one at its first call.
    bound = [device] if is_new_nccl(dist.ProcessGroupNCCL) else []
    make: Callable[..., NativeBackend] = dist.ProcessGroupNCCL
    return make(store, rank, len(global_ranks), options, *bound)
