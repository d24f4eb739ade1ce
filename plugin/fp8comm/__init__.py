"""FP8 collectives for PyTorch.

Under torch.compile:
- Collectives and stochastic casts keep their order, also against PyTorch's own collectives, and are
  never dropped or merged.
- Their results are saved for backward, also within a compiled checkpoint. An
  `activation_memory_budget` of 0, or any under 1 in a graph with nothing else worth saving, makes
  Inductor fail on them, and backend `"aot_eager"` repeat them in backward, with new stochastic
  draws.
- A compiled call runs on the current stream, even with `async_op`, as does any that needs a
  gradient.
- all_reduce and broadcast cost a copy in and a copy out.

In a CUDA graph:
- With `async_op`, call work.wait() within the capture. work.is_completed() raises there. Under the
  cudaMallocAsync allocator, a captured call runs on the current stream.
- A stochastic recipe draws anew at each replay.
- stats() counts the capture, and not the replays.
- A replayed step keeps the settings of its capture, even within exact().
- Under DDP, capture a step whose gradients start as None, or each replay pays for accumulating.

A tensor that is not contiguous costs a collective one copy, and another to write it in place. An
expanded one cannot be written.

In deterministic mode, a one-byte dtype without a NaN starts with every bit set.

How a group connects:
- On backend "fp8" with `device_id=`, NCCL connects when the group is made, and subgroups are
  splits. Without, it connects at the group's first CUDA call, on that call's GPU. If that call is a
  batch_isend_irecv, all ranks of the group must make it. Gloo connects when the group is made, or
  on a machine with a GPU at its first collective on the CPU.
- Connecting waits for all ranks, also in a call that is then refused. On a side that connects late,
  the first send between two ranks may block until its receive is posted.
- On "nccl" and "gloo", a group's first use waits while the ranks tell each other their nodes. That
  is a gather of 16 bytes a rank, or goes through the store if the group has two backends or no
  bound GPU.

When a group is aborted:
- A scaled message that never began decodes as NaN, unless the workspace holds the same call's from
  a graph's last replay, or from another group. That, a message cut short, and plain bytes can look
  like data.
- On backend "fp8", later calls raise and say so. The old "nccl" does not tell of an abort, so the
  error there may speak of ranks that differ.
- The further NCCL communicators that fp8comm makes for a group end with it, are suspended with it,
  and share extensions of its timeout. For that, the first of them wraps those methods of PyTorch's.
  The abort and shutdown of a bare "nccl" backend, rather than of its group, do not reach them.

Where PyTorch goes by a backend's name or class, on backend "fp8":
- Up to 2.13, dist.monitored_barrier() raises. Call group.monitored_barrier(timeout).
- Up to 2.13, the private _set_pg_timeout only warns. Call group.set_timeout(timeout).
- On 2.14, new_group(backend="nccl") raises if the default group has a `device_id`. Call
  new_group().
- group.name() and DDP's logging data say "custom". Call dist.get_backend(group).

In the flight recorder, on backend "fp8":
- Up to 2.15, NCCL's shows each step as a call on bytes, and an empty broadcast on either side of an
  asynchronous call. Up to 2.14, Gloo's shows the steps too.
- From 2.15, _dump_fr_trace(backend="fp8") has the calls, one entry each.
"""

from torch.serialization import add_safe_globals as _add_safe_globals

import _fp8comm_entry
from fp8comm import (
    _extension,  # noqa: F401  # Must come before anything that imports fp8comm._C.
    ddp,
    export,
    fsdp,
    optim,
    tp,
)
from fp8comm._compress import compress
from fp8comm._enable import enable
from fp8comm._exact import exact
from fp8comm._ops import autograd as _autograd  # noqa: F401  # Registers the operators' backward.
from fp8comm._ops.all_gather import all_gather
from fp8comm._ops.all_to_all import all_to_all
from fp8comm._ops.broadcast import broadcast
from fp8comm._ops.cat import cat
from fp8comm._ops.fill import fill_empty_
from fp8comm._ops.quantize import quantize
from fp8comm._ops.reductions import all_reduce, reduce_scatter
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor
from fp8comm._stats import stats
from fp8comm._variable import obey as _obey_variable

__all__ = [
    "Recipe",
    "ScaledTensor",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "cat",
    "compress",
    "ddp",
    "enable",
    "exact",
    "export",
    "fill_empty_",
    "fsdp",
    "optim",
    "quantize",
    "reduce_scatter",
    "stats",
    "tp",
]

# A pickle names a class by its module, and the private ones may move.
Recipe.__module__ = ScaledTensor.__module__ = __name__
optim.AdamW.__module__ = optim.__name__
_add_safe_globals([Recipe, ScaledTensor])

# PyTorch skips the entry point under TORCH_DEVICE_BACKEND_AUTOLOAD=0.
_fp8comm_entry.register_backend()
_obey_variable()
