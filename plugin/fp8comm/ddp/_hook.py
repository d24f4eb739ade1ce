"""The communication hook, which averages a bucket among the ranks."""

import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch._compile import _disable_dynamo
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _groups
from fp8comm._arguments import WIDE
from fp8comm.ddp import _internals
from fp8comm.ddp._plan import Item, Plan


def _active_ranks(group: dist.ProcessGroup, device: torch.device) -> torch.Tensor:
    active = torch.full((), not _internals.has_joined(), dtype=torch.int32, device=device)
    dist.all_reduce(active, group=group)
    return active


def _average_by_plan(
    bucket: GradBucket, items: Sequence[Item], group: dist.ProcessGroup, uneven: bool
) -> Future[torch.Tensor]:
    buffer = bucket.buffer()
    gradients = [
        gradient if item.shape is None else gradient.view(item.shape)
        for gradient, item in zip(bucket.gradients(), items, strict=True)
    ]
    _groups.communicator(group).all_reduce_list(gradients, [item.recipe for item in items], "avg")
    if uneven:
        # Dividing a sum would let fp16 overflow where the mean does not.
        buffer.mul_(group.size() / _active_ranks(group, buffer.device))
    future: Future[torch.Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
    # This records an event on the current stream, which the future's wait() puts another behind.
    future.set_result(buffer)
    return future


def _average_as_ddp(
    buffer: torch.Tensor, group: dist.ProcessGroup, uneven: bool
) -> Future[torch.Tensor]:
    """With the same roundings."""
    if uneven:
        buffer.div_(_active_ranks(group, buffer.device))
    elif buffer.is_sparse:
        buffer.div_(group.size())
    else:
        buffer.mul_(1 / group.size())
    summed: Future[list[torch.Tensor]] = group.allreduce([buffer]).get_future()
    return summed.then(lambda done: done.value()[0])


def _count(group: dist.ProcessGroup, items: Sequence[Item]) -> None:
    for reason, tensors in Counter(item.fallback for item in items if item.fallback).items():
        _groups.communicator(group).count_fallbacks(reason, tensors)


class Hook:
    """DDP cannot remove a hook, so each wrapper keeps one, and enable replaces its plan."""

    def __init__(self, wrapper: DistributedDataParallel, plan: Plan | None) -> None:
        self.plan = plan
        # The garbage collector cannot see a cycle that runs through DDP's C++ reducer.
        self.wrapper = weakref.ref(wrapper)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of the wrapper has a new reducer, without any hook.
        return object, ()

    def _beside_backward(self, buffer: torch.Tensor) -> AbstractContextManager[object]:
        """On CUDA, a side stream that follows what the current one holds."""
        if not buffer.is_cuda:
            return nullcontext()
        side = self._streams.get(buffer.device)
        if side is None:
            # A cast that queued behind backward would hold up the transfer on every rank.
            side = self._streams[buffer.device] = torch.cuda.Stream(buffer.device, priority=-1)
        side.wait_stream(torch.cuda.current_stream(buffer.device))
        buffer.record_stream(side)
        return torch.cuda.stream(side)

    def average(self, bucket: GradBucket) -> Future[torch.Tensor]:
        wrapper, buffer, parameters = self.wrapper(), bucket.buffer(), bucket.parameters()
        assert wrapper is not None
        group = wrapper.process_group
        items = []
        if self.plan is not None:
            items = [self.plan.item(parameter) for parameter in parameters]
            _count(group, items)
        uneven = _internals.averages_over_active_ranks(wrapper)
        # A bucket of exempt gradients goes to the core too, where compress() cannot quantize it.
        # The buffer of complex gradients is real, and bucket.gradients() covers only half of it.
        if self.plan is None or buffer.is_sparse or parameters[0].dtype not in WIDE:
            return _average_as_ddp(buffer, group, uneven)
        with self._beside_backward(buffer):
            return _average_by_plan(bucket, items, group, uneven)


@_disable_dynamo
def fp8comm_hook(hook: Hook, bucket: GradBucket) -> Future[torch.Tensor]:
    return hook.average(bucket)


def installed(wrapper: DistributedDataParallel) -> Hook | None:
    hooks = (state for state in _internals.hook_states(wrapper) if isinstance(state, Hook))
    return next((hook for hook in hooks if hook.wrapper() is wrapper), None)


def follow(wrapper: DistributedDataParallel, plan: Plan | None) -> None:
    if hook := installed(wrapper):
        hook.plan = plan
    elif plan:
        wrapper.register_comm_hook(Hook(wrapper, plan), fp8comm_hook)
