"""Counts the gradients that are too small to pay, where DDP reduces them without our hook.

DDP divides a gradient as it copies it into a bucket, unless it has a hook. So even a hook that only
all-reduces would cost a pass over the gradients.
"""

import weakref
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from fp8comm._stats import count_fallbacks

_handles: WeakKeyDictionary[DistributedDataParallel, RemovableHandle] = WeakKeyDictionary()


def start(wrapper: DistributedDataParallel, reasons: Mapping[torch.Tensor, str]) -> None:
    """Counts them all in each backward that reduces, when the largest gets its gradient."""
    trained = [parameter for parameter in reasons if parameter.requires_grad]
    counted, owner = [reasons[parameter] for parameter in trained], weakref.ref(wrapper)

    def count(_: torch.Tensor) -> None:
        if (alive := owner()) is not None and alive.require_backward_grad_sync:
            count_fallbacks(alive.process_group, counted)

    _handles[wrapper] = max(trained, key=torch.numel).register_post_accumulate_grad_hook(count)


def stop(wrapper: DistributedDataParallel) -> None:
    if handle := _handles.pop(wrapper, None):
        handle.remove()
