"""Casts an input once for all the linear layers that read it, one after the other.

A cast is reused while the input's version is unchanged, which misses a write through a raw pointer.
So it is kept only for a layer that trains its weight. PyTorch's own would have saved the input for
backward, and then no correct program writes to it.
"""

import weakref
from typing import NamedTuple

import torch

from fp8comm import _C
from fp8comm._compat.autograd import base_of, version_of
from fp8comm._compat.tracing import is_traced
from fp8comm._kept import matmuls


class _Cast(NamedTuple):
    # Tensor parallelism gives each layer its own view of the input.
    base: weakref.ref[torch.Tensor]
    view: tuple[object, ...]
    operands: list[torch.Tensor]


_latest: _Cast | None = None


def forget(*_: object) -> None:
    """Call it where a unit's forward starts and ends, since the input may be rewritten then."""
    global _latest
    _latest = None


def cast(x: torch.Tensor, trains_weight: bool) -> list[torch.Tensor]:
    """As matmuls.cast(), both ways if `trains_weight`."""
    global _latest
    # A compiler merges equal calls by itself, and selective checkpointing counts them.
    if is_traced() or x.is_inference():
        return matmuls.cast(x, trains_weight)
    base, latest = base_of(x), _latest
    # A CUDA graph must make its own casts, since its replays change no version.
    queue = _C.current_stream_handle(x), _C.capture_id(x.device)
    view = (x.data_ptr(), x.shape, x.stride(), x.dtype, version_of(x), queue)
    if latest and latest.base() is base and latest.view == view:
        return latest.operands if trains_weight else latest.operands[:2]
    # Its memory can serve the next cast.
    _latest = latest = None
    operands = matmuls.cast(x, trains_weight)
    if trains_weight:
        _latest = _Cast(weakref.ref(base, forget), view, operands)
    return operands
