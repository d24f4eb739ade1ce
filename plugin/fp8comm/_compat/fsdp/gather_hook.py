"""The hooks on an FSDP2 group's all-gather of weights."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from operator import attrgetter, is_
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function
from torch.utils._pytree import tree_leaves

from fp8comm import _C
from fp8comm._compat.fsdp.group import Group
from fp8comm._compat.fsdp.hook import Hook
from fp8comm._compat.fsdp.parameter import Parameter
from fp8comm._compat.fsdp.parameter_swap import ParameterSwap
from fp8comm._compress import paused
from fp8comm._kept import shared_input

_NO_RANGE = nullcontext()
_shard_of = attrgetter("_sharded_param_data")
_status_of = attrgetter("sharded_param.requires_grad", "sharded_param.is_meta")

# A gather in flight, or one that starts only when it is given its outputs.
StartedGather = _C.PendingWeights | Callable[[list[torch.Tensor]], _C.PendingWeights]
# Counts the weights that FSDP2 has just gathered on a process group.
Count = Callable[[dist.ProcessGroup], None]


class Gather(Protocol):
    # The parameters that it gathers, in the group's order. FSDP2 gathers the others.
    parameters: list[Parameter]
    # How many of them it rounds.
    quantized: int

    def start(
        self, shards: list[torch.Tensor], generation: int, stream: torch.Stream | None
    ) -> StartedGather: ...
    def finish(self, started: StartedGather) -> list[torch.Tensor]: ...
    def count_regather(self, group: dist.ProcessGroup) -> None: ...


class _PendingGather:
    """A gather in flight. It stands in for FSDP2's AllGatherResult, and then its AllGatherState."""

    __slots__ = ("all_gather_output", "message", "purpose", "stock", "stream")

    def __init__(
        self,
        message: StartedGather,
        purpose: object,
        stream: torch.Stream | None,
        empty: torch.Tensor,
    ) -> None:
        """purpose: the pass that asked for it, as one of FSDP2's training states, or None."""
        self.message, self.purpose, self.stream = message, purpose, stream
        self.all_gather_output = empty
        # FSDP2's own AllGatherResult, if it is gathering some of the parameters.
        self.stock: Any = None

    @property
    def all_gather_work(self) -> object:
        return self.stock and self.stock.all_gather_work

    @property
    def event(self) -> torch.Event | None:
        """FSDP2 waits for it only to drop an unused gather, so it is recorded on demand."""
        theirs: torch.Event | None = self.stock and self.stock.all_gather_event
        if self.stream is None:
            return theirs
        if theirs is not None:
            self.stream.wait_event(theirs)
        return self.stream.record_event()

    all_gather_event = event


class _ShardWatch:
    """Notices a shard that is replaced, as by to() or load_state_dict(assign=True).

    Its references are weak, so that the old memory is freed at once.
    """

    def __init__(self, inner: Any) -> None:  # noqa: ANN401
        self._parameters = inner.fsdp_params
        self._seen: list[weakref.ref[torch.Tensor]] = []
        self._generation = 0

    def look(self) -> tuple[list[torch.Tensor], int]:
        """The shards, and a number that changes when they do."""
        shards = list(map(_shard_of, self._parameters))
        if not (self._seen and all(map(is_, map(weakref.ref.__call__, self._seen), shards))):
            self._seen = list(map(weakref.ref, shards))
            self._generation += 1
        return shards, self._generation


def _range_for_modes(name: str) -> AbstractContextManager[object]:
    """FSDP2's profiler range, if a dispatch mode is watching. It gives None if not.

    Selective checkpointing counts ranges as operators, and fails if forward has fewer than FSDP2
    adds to its recomputation.
    """
    return record_function(name) if torch._C._len_torch_dispatch_stack() else _NO_RANGE


class _UnshardHook(Hook):
    """What both hooks use of FSDP2's own gather."""

    def _unshard_as_stock(self, inner: Any, async_op: bool, count: Count) -> None:  # noqa: ANN401
        if inner._all_gather_result is not None:
            return
        with paused():
            self._stock.unshard(inner, async_op)
        if inner._all_gather_result is not None and not self._is_fake():
            count(inner._all_gather_process_group)

    def _wait_as_stock(self, inner: Any) -> None:  # noqa: ANN401
        # FSDP2 keeps the tensors of its first gather, and could not train inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            self._stock.wait_for_unshard(inner)


class StockGatherHook(_UnshardHook):
    """Leaves the gather to FSDP2, but counts its weights and keeps compress away from them."""

    overrides = ("unshard", "wait_for_unshard")

    def __init__(self, group: Group, count: Count) -> None:
        super().__init__(group)
        self._count = count

    def unshard(self, async_op: bool = False) -> None:
        self._unshard_as_stock(self._inner, async_op, self._count)

    def wait_for_unshard(self) -> None:
        self._wait_as_stock(self._inner)


class GatherHook(_UnshardHook):
    overrides = ("lazy_init", "unshard", "wait_for_unshard", "post_forward", "_to_sharded")

    def __init__(self, group: Group, gather: Gather, count: Count) -> None:
        super().__init__(group)
        inner = group.inner
        self._gather, self._count = gather, count
        self._is_ours = [parameter in gather.parameters for parameter in group.parameters]
        self._subclasses = [p.inner for p in group.parameters if p not in gather.parameters]
        # Looking up an enum's member is slow.
        states = type(inner._training_state)
        self._forward, self._pre_backward = states.FORWARD, states.PRE_BACKWARD
        self._sharded = type(inner._sharded_state).SHARDED
        self._default_comm = inner._all_gather_comm
        self._watch = _ShardWatch(inner)
        self._initialized_for: tuple[object, object] = (None, None)
        self._swap: ParameterSwap | None = None
        self._unsharded_by_this_forward = False
        # A method given to register_fsdp_forward_method may call forward.
        self._nested_forwards = 0
        # With one rank there is no wire time to hide, and a side stream would only hold memory.
        self._overlaps = inner.device.type != "cpu" and group.ranks > 1

    def lazy_init(self) -> None:
        """FSDPModule.unshard calls it each time. It is skipped while the shards are unchanged."""
        status = list(map(_status_of, self._inner.fsdp_params))
        if self._initialized_for != (self._watch.look()[1], status):
            self._stock.lazy_init(self._inner)
            self._initialized_for = (self._watch.look()[1], status)

    def unshard(self, async_op: bool = False) -> None:
        inner = self._inner
        shared_input.forget()
        state = inner._training_state
        in_backward = torch._C._current_graph_task_id() != -1
        if (pending := inner._all_gather_result) is not None:
            is_for_backward = getattr(pending, "purpose", None) is self._pre_backward
            if in_backward or not is_for_backward:
                return
            # A backward prefetch that nothing used has an earlier step's weights.
            if (event := pending.event) is not None:
                inner.device_handle.current_stream().wait_event(event)
            inner._all_gather_result = pending = None
        if inner._sharded_state is not self._sharded or self._is_fake():
            self._nested_forwards += self._unsharded_by_this_forward and state is self._forward
            # This does nothing if the group is unsharded.
            self._unshard_as_stock(inner, async_op, self._gather.count_regather)
            return
        if state is self._pre_backward and not inner.unshard_in_backward:
            return
        if inner._all_gather_comm is not self._default_comm:
            self._group.check_setters(weights=True, grads=False)
        stream = self._side_stream(state, async_op) if self._overlaps else None
        shards, generation = self._watch.look()
        if self._subclasses:
            shards = list(compress(shards, self._is_ours))
        with _range_for_modes("FSDP::all_gather"):
            message = self._gather.start(shards, generation, stream)
        # An exception can leave the state behind, and a checkpoint runs forwards inside backward.
        purpose = state if in_backward == (state is self._pre_backward) else None
        pending = _PendingGather(message, purpose, stream, inner._all_gather_output)
        if self._subclasses:
            view = self._view_of_subclasses(None)
            self._unshard_as_stock(view, async_op, self._count)
            pending.stock = view._all_gather_result
        inner._all_gather_result = pending

    def _side_stream(self, state: object, async_op: bool) -> torch.Stream | None:
        inner = self._inner
        if inner.unshard_async_op:
            return None
        # It is made in the first forward, whose root orders it after the optimizer.
        stream: torch.Stream | None = getattr(inner.comm_ctx, "all_gather_copy_in_stream", None)
        if async_op and stream is not None:
            stream.wait_stream(inner.device_handle.current_stream())
            return stream
        return stream if state in (self._forward, self._pre_backward) else None

    def _view_of_subclasses(self, result: object) -> Any:  # noqa: ANN401
        """A group of only the tensor subclasses, for FSDP2's own methods to gather."""
        view = copy.copy(self._inner)
        for name in self.overrides:
            del vars(view)[name]
        view.fsdp_params, view._all_gather_result = self._subclasses, result
        return view

    def wait_for_unshard(self) -> None:
        inner = self._inner
        pending = inner._all_gather_result
        if not isinstance(pending, _PendingGather):
            self._stock.wait_for_unshard(inner)
            return
        context = inner.comm_ctx
        in_forward = inner._training_state is self._forward
        if in_forward and (previous := context.all_gather_state) is not None:
            # Our messages order their own stream when they are dropped.
            if not isinstance(previous, _PendingGather):
                context.all_gather_copy_in_stream.wait_event(previous.event)
                context.all_gather_stream.wait_event(previous.event)
            context.all_gather_state = previous = None
        with _range_for_modes("FSDP::all_gather_copy_out") as is_watched:
            # A memory tracker sees only what Python allocates.
            for parameter in self._gather.parameters if is_watched else ():
                parameter.inner.alloc_all_gather_outputs()
            outputs = self._gather.finish(pending.message)
        inner._all_gather_result = None
        self._unsharded_by_this_forward = in_forward and pending.purpose is self._forward
        self._nested_forwards = 0
        if self._subclasses:
            self._wait_as_stock(self._view_of_subclasses(pending.stock))
            inner._to_unsharded()
            return
        if self._swap is None or self._swap.outputs is not outputs:
            self._swap = ParameterSwap(self._group, outputs)
        self._swap.to_unsharded()
        if in_forward and pending.stream is not None:
            # Dropping it now would make the next unit's gather wait for this decode.
            context.all_gather_state = pending

    def post_forward(self, module: nn.Module, inputs: object, output: object) -> object:
        """Reshards if no backward will, so that rounded weights are not taken for the real ones."""
        inner = self._inner
        shared_input.forget()
        output = self._stock.post_forward(inner, module, inputs, output)
        if self._nested_forwards:
            self._nested_forwards -= 1
            return output
        is_left_rounded = self._gather.quantized and inner._sharded_state is not self._sharded
        if (
            self._unsharded_by_this_forward
            and is_left_rounded
            and not (self._has_backward(output) or self._group.is_told_to_stay_unsharded)
        ):
            self._to_sharded()
        self._unsharded_by_this_forward = False
        return output

    def _has_backward(self, output: object) -> bool:
        if not torch.is_grad_enabled():
            return False
        if any(parameter.trainable for parameter in self._group.parameters):
            return True
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        # An output of an unknown class may hide its tensors.
        return not tensors or any(tensor.requires_grad for tensor in tensors)

    def _to_sharded(self) -> None:
        if self._swap is None or not self._swap.to_sharded():
            self._stock._to_sharded(self._inner)
