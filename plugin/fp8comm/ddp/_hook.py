"""The communication hook, which averages a bucket among the ranks."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _C, _groups
from fp8comm._compat import ddp
from fp8comm._compat.ddp import GradBucket
from fp8comm._compat.tracing import disable_dynamo
from fp8comm._compress import paused
from fp8comm._stats import count_fallbacks
from fp8comm.ddp._accumulation import Accumulation
from fp8comm.ddp._plan import Plan
from fp8comm.ddp._positions import positions

# The modules of each open block of fp8comm.exact.
_exact_blocks: list[Collection[nn.Module]] = []


def _active_ranks(group: dist.ProcessGroup, device: torch.device) -> torch.Tensor:
    active = torch.full((), not ddp.has_joined(), dtype=torch.int32, device=device)
    with paused():
        dist.all_reduce(active, group=group)
    return active


def _average_as_ddp(
    buffer: torch.Tensor, group: dist.ProcessGroup, uneven: bool
) -> Future[torch.Tensor]:
    """Averages a bucket with the same roundings as DDP's own all-reduce."""
    if uneven:
        buffer.div_(_active_ranks(group, buffer.device))
    elif buffer.is_sparse:
        buffer.div_(group.size())
    else:
        buffer.mul_(1 / group.size())
    summed: Future[list[torch.Tensor]] = group.allreduce([buffer]).get_future()
    return summed.then(lambda done: done.value()[0])


class Hook:
    """DDP cannot remove a hook, so each wrapper keeps one, and enable replaces its plan."""

    def __init__(self, wrapper: DistributedDataParallel, module: nn.Module, plan: Plan) -> None:
        """module: the wrapper, or else the module that was given to replicate()."""
        self.plan = plan
        # The garbage collector cannot see a cycle that runs through DDP's C++ reducer.
        self.wrapper = weakref.ref(wrapper)
        self._module = weakref.ref(module)
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        # A rank that is alone rounds nothing.
        parameters = ddp.bucketed_parameters(wrapper)
        watched = parameters if wrapper.process_group.size() > 1 else []
        self._accumulations = {
            device: Accumulation(device, (p for p in watched if p.device == device))
            for device in {parameter.device for parameter in parameters}
        }
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of the wrapper has a new reducer, without any hook.
        return object, ()

    def _beside_backward(self, buffer: torch.Tensor) -> AbstractContextManager[object]:
        """On CUDA, a side stream that follows what the current one holds."""
        if not _C.can_use_side_stream(buffer.device):
            return nullcontext()
        side = self._streams.get(buffer.device)
        if side is None:
            # A cast that queued behind backward would hold up the transfer on every rank.
            side = self._streams[buffer.device] = torch.cuda.Stream(buffer.device, priority=-1)
        side.wait_stream(torch.cuda.current_stream(buffer.device))
        buffer.record_stream(side)
        return torch.cuda.stream(side)

    def _average_by_plan(
        self, bucket: GradBucket, group: dist.ProcessGroup, uneven: bool
    ) -> Future[torch.Tensor]:
        buffer, parameters, gradients = bucket.buffer(), bucket.parameters(), bucket.gradients()
        items = [self.plan.items[parameter] for parameter in parameters]
        rounded = {p: g for p, g, i in zip(parameters, gradients, items, strict=True) if i.recipe}
        accumulation = self._accumulations[buffer.device]
        earlier = accumulation.prepare(bucket.index(), rounded)
        numbers = [self._numbers[parameter] for parameter in parameters]
        places = positions(numbers, group.size(), always=self.plan.has_uneven_peers)
        # Empty tensors fill the gaps.
        shaped = [buffer[:0]] * (max(places) + 1)
        recipes: list[_C.Recipe | None] = [None] * len(shaped)
        for place, gradient, item in zip(places, gradients, items, strict=True):
            shaped[place] = gradient if item.shape is None else gradient.view(item.shape)
            recipes[place] = item.recipe
        if self.plan.has_uneven_peers and not rounded:
            # A peer may have these beside a quantized tensor, which makes them be summed in fp32.
            shaped.append(buffer[:0])
            recipes.append(self.plan.recipe)
        rng = self.plan.rng
        with self._beside_backward(buffer):
            with accumulation.without(earlier, group):
                with rng.reduction(buffer.device) if rng else nullcontext():
                    _groups.communicator(group).all_reduce_list(shaped, recipes, "avg")
                if uneven:
                    # Dividing a sum would let fp16 overflow where the mean does not.
                    buffer.mul_(group.size() / _active_ranks(group, buffer.device))
            future: Future[torch.Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else [])
            # This records an event on the current stream, which wait() puts another behind.
            future.set_result(buffer)
        return future

    def average(self, bucket: GradBucket) -> Future[torch.Tensor]:
        wrapper, module = self.wrapper(), self._module()
        assert wrapper is not None
        assert module is not None
        plan, parameters = self.plan, bucket.parameters()
        group = wrapper.process_group
        uneven = ddp.averages_over_active_ranks(wrapper)
        is_exact = any(m in block for block in _exact_blocks for m in module.modules())
        if not is_exact:
            count_fallbacks(group, (plan.reasons.get(parameter, "") for parameter in parameters))
        # A bucket has one dtype, and a sparse gradient has a bucket of its own.
        if parameters[0] in plan.items and not is_exact:
            averaged = self._average_by_plan(bucket, group, uneven)
        else:
            with paused(bool(plan.reasons) or not plan.exempt.isdisjoint(parameters)):
                averaged = _average_as_ddp(bucket.buffer(), group, uneven)
        for accumulation in self._accumulations.values() if bucket.is_last() else ():
            accumulation.end_backward(rounds=bool(plan.items))
        return averaged


@disable_dynamo
def fp8comm_hook(hook: Hook, bucket: GradBucket) -> Future[torch.Tensor]:
    return hook.average(bucket)


def installed(wrapper: DistributedDataParallel) -> Hook | None:
    hooks = (state for state in ddp.hook_states(wrapper) if isinstance(state, Hook))
    return next((hook for hook in hooks if hook.wrapper() is wrapper), None)


def install(wrapper: DistributedDataParallel, module: nn.Module, plan: Plan) -> None:
    wrapper.register_comm_hook(Hook(wrapper, module, plan), fp8comm_hook)


@contextmanager
def suspended(modules: Collection[nn.Module]) -> Iterator[None]:
    """Suspends every wrapper in `modules`, or around one of them."""
    _exact_blocks.append(modules)
    try:
        yield
    finally:
        _exact_blocks.remove(modules)
