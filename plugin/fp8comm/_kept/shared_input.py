"""Casts an input once for all the linear layers that read it, one after the other.

Autograd misses some writes between two layers: through .data, by a collective, by a user's kernel.
So each later layer has the device read the input again, and cast any tile that has changed.
"""

import weakref
from typing import NamedTuple

import torch

from fp8comm import _C
from fp8comm._compat.autograd import base_of, version_of


class _Latest(NamedTuple):
    # Tensor parallelism gives each layer its own view of the input.
    base: weakref.ref[torch.Tensor]
    view: tuple[object, ...]
    both_ways: bool
    cast: _C.SharedCast


_latest: _Latest | None = None


def forget(*_: object) -> None:
    """Frees the latest cast. Call it where a unit's forward starts and ends."""
    global _latest
    _latest = None


def cast(x: torch.Tensor, both_ways: bool, dtype: torch.dtype) -> _C.SharedCast | None:
    """The cast for a layer that computes in `dtype`, or None if that layer must make its own."""
    global _latest
    # A change reaches what earlier layers have saved. It does so in PyTorch too, except here, where
    # PyTorch would have saved a copy.
    if not x.is_contiguous() or (both_ways and x.dtype != dtype):
        return None
    base, latest = base_of(x), _latest
    # A CUDA graph must own the memory that it writes.
    queue = _C.current_stream_handle(x), _C.capture_id(x.device)
    view = (x.data_ptr(), x.shape, x.dtype, x.is_inference() or version_of(x), queue)
    if latest and latest.base() is base and latest.view == view and latest.both_ways >= both_ways:
        latest.cast.refresh(x)
        return latest.cast
    # Its memory can serve the next cast.
    _latest = latest = None
    shared = _C.SharedCast(x, both_ways)
    _latest = _Latest(weakref.ref(base, forget), view, both_ways, shared)
    return shared
