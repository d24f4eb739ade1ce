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

A tensor that is not contiguous costs a collective one copy, and another to write it in place. An
expanded one cannot be written.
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
