"""The methods of an FSDP2 group that fp8comm overrides, each on the group's own instance."""

from __future__ import annotations

import copy
import importlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from operator import attrgetter, is_
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.profiler import record_function
from torch.utils._pytree import tree_leaves

from fp8comm import _C
from fp8comm._compress import paused
from fp8comm.fsdp._internals import Group, Parameter

_NO_RANGE = nullcontext()
_shard_of = attrgetter("_sharded_param_data")
_status_of = attrgetter("sharded_param.requires_grad", "sharded_param.is_meta")

# A gather in flight, or one that starts only when it is given its outputs.
Started = _C.PendingWeights | Callable[[list[torch.Tensor]], _C.PendingWeights]
# Counts the weights that FSDP2 has just gathered on a process group.
Count = Callable[[dist.ProcessGroup], None]


class Gather(Protocol):
    # Those that it gathers, in the group's order. FSDP2 gathers the others.
    parameters: list[Parameter]
    # How many of them it rounds.
    quantized: int

    def start(
        self, shards: list[torch.Tensor], generation: int, stream: torch.Stream | None
    ) -> Started: ...
    def finish(self, started: Started) -> list[torch.Tensor]: ...
    def count_regather(self, group: dist.ProcessGroup) -> None: ...


class Scatter(Protocol):
    def run(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        group: dist.ProcessGroup,
        present: list[int],
        divisor: float,
    ) -> bool: ...
    def count_all_reduce(self, group: dist.ProcessGroup, present: list[int]) -> None: ...


class _Pending:
    """A gather in flight. It stands in for FSDP2's AllGatherResult, and then its AllGatherState."""

    __slots__ = ("all_gather_output", "message", "purpose", "stock", "stream")

    def __init__(
        self, message: Started, purpose: object, stream: torch.Stream | None, empty: torch.Tensor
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
        """FSDP2 waits for it before it drops this, which is rare enough to record it late."""
        theirs: torch.Event | None = self.stock and self.stock.all_gather_event
        if self.stream is None:
            return theirs
        if theirs is not None:
            self.stream.wait_event(theirs)
        return self.stream.record_event()

    all_gather_event = event


class _Swap:
    """Registers a group's unsharded or sharded parameters, as FSDP2 does but in less time.

    It serves one set of unsharded parameters, whose memory is `outputs`.
    """

    def __init__(self, group: Group, outputs: list[torch.Tensor]) -> None:
        self.outputs, self._inner = outputs, group.inner
        layouts = type(group.inner._sharded_state)
        self._sharded, self._unsharded = layouts.SHARDED, layouts.UNSHARDED
        self._rows = [
            (inner, inner._unsharded_param, output.untyped_storage(), view.holders)
            for inner, output, view in zip(
                group.inner.fsdp_params, outputs, group.parameters, strict=True
            )
        ]
        # A module with a __setattr__ of its own, such as an RNN, must be told of each swap.
        self._is_plain = all(
            type(module).__setattr__ is nn.Module.__setattr__
            for view in group.parameters
            for module, _ in view.holders
        )

    def to_unsharded(self) -> None:
        if not self._is_plain:
            self._inner._to_unsharded()
            return
        state = self._inner._sharded_state = self._unsharded
        for inner, unsharded, _, holders in self._rows:
            if inner.sharded_param.requires_grad is not unsharded.requires_grad:
                unsharded.requires_grad_(not unsharded.requires_grad)
            for module, name in holders:
                module._parameters[name] = unsharded
            inner.sharded_state = state

    def to_sharded(self) -> bool:
        """False, having done nothing, in the cases that it leaves to FSDP2."""
        if not self._is_plain or self._inner._sharded_state is not self._unsharded:
            return False
        state = self._inner._sharded_state = self._sharded
        for inner, _, storage, holders in self._rows:
            for module, name in holders:
                module._parameters[name] = inner.sharded_param
            if not getattr(inner, "keep_unsharded_storage", False):
                storage.resize_(0)
            inner.sharded_state = state
        return True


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


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "fsdp.enable: the stream is capturing a CUDA graph, which cannot hold a unit's "
            "collectives; capture only what runs between FSDP2's hooks"
        )


def check_hooks_run_eagerly() -> None:
    """Older versions can trace their hooks, and then manage the unsharded memory differently."""
    common = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_common")
    if getattr(common, "compiled_autograd_enabled", bool)():
        raise NotImplementedError(
            "fsdp.enable: compiled autograd traces FSDP2's hooks, and cannot trace fp8comm's; "
            "compile the blocks only, or enable with weights=None and grads=None"
        )


class _Hook:
    overrides: ClassVar[tuple[str, ...]]

    def __init__(self, group: Group) -> None:
        self._group, self._inner, self._stock = group, group.inner, type(group.inner)

    def install(self) -> None:
        for name in self.overrides:
            if hasattr(self._stock, name):
                setattr(self._inner, name, getattr(self, name))

    def _is_dry_run(self) -> bool:
        """Under FakeTensorMode there is no memory to cast, so FSDP2 runs as it would alone."""
        return type(self._inner.fsdp_params[0]._sharded_param_data) is FakeTensor

    def _unshard_as_stock(self, inner: Any, async_op: bool, count: Count) -> None:  # noqa: ANN401
        if inner._all_gather_result is not None:
            return
        with paused():
            self._stock.unshard(inner, async_op)
        if inner._all_gather_result is not None and not self._is_dry_run():
            count(inner._all_gather_process_group)

    def _wait_as_stock(self, inner: Any) -> None:  # noqa: ANN401
        # FSDP2 keeps the tensors of its first gather, and could not train inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            self._stock.wait_for_unshard(inner)


class StockGatherHook(_Hook):
    """Leaves the gather to FSDP2, but counts its weights and keeps compress away from them."""

    overrides = ("unshard", "wait_for_unshard")

    def __init__(self, group: Group, count: Count) -> None:
        super().__init__(group)
        self._count = count

    def unshard(self, async_op: bool = False) -> None:
        self._unshard_as_stock(self._inner, async_op, self._count)

    def wait_for_unshard(self) -> None:
        self._wait_as_stock(self._inner)


class GatherHook(_Hook):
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
        self._settled: tuple[object, object] = (None, None)
        self._swap: _Swap | None = None
        self._unsharded_by_this_forward = False
        # A method given to register_fsdp_forward_method may call forward.
        self._nested_forwards = 0
        # With one rank there is no wire time to hide, and a side stream would only hold memory.
        self._overlaps = inner.device.type != "cpu" and group.process_group.size() > 1

    def lazy_init(self) -> None:
        """FSDPModule.unshard repeats it each time, though it depends on nothing but these."""
        status = list(map(_status_of, self._inner.fsdp_params))
        if self._settled != (self._watch.look()[1], status):
            self._stock.lazy_init(self._inner)
            self._settled = (self._watch.look()[1], status)

    def unshard(self, async_op: bool = False) -> None:
        inner = self._inner
        _refuse_capture(inner.device)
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
        if inner._sharded_state is not self._sharded or self._is_dry_run():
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
        pending = _Pending(message, purpose, stream, inner._all_gather_output)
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
        if not isinstance(pending, _Pending):
            self._stock.wait_for_unshard(inner)
            return
        context = inner.comm_ctx
        in_forward = inner._training_state is self._forward
        if in_forward and (previous := context.all_gather_state) is not None:
            # Our messages order their own stream when they are dropped.
            if not isinstance(previous, _Pending):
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
            self._swap = _Swap(self._group, outputs)
        self._swap.to_unsharded()
        if in_forward and pending.stream is not None:
            # Dropping it now would make the next unit's gather wait for this decode.
            context.all_gather_state = pending

    def post_forward(self, module: nn.Module, inputs: object, output: object) -> object:
        """Rounded weights that no backward will use must not pass for the model's own."""
        inner = self._inner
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


class StockScatterHook(_Hook):
    """Leaves the reductions to FSDP2, but keeps compress away from them."""

    overrides = ("post_backward",)

    def post_backward(self, *unused: object) -> None:
        with paused():
            self._stock.post_backward(self._inner, *unused)


class ScatterHook(_Hook):
    """It is the group's ReduceScatter for the length of each post_backward."""

    overrides = ("post_backward", "_take_unsharded_grads_to_reduce")

    def __init__(self, group: Group, scatter: Scatter, has_exact_gradient: bool) -> None:
        """has_exact_gradient: HSDP's all-reduce holds one, so compress must leave that alone."""
        super().__init__(group)
        inner = group.inner
        self._scatter, self._has_exact_gradient = scatter, has_exact_gradient
        self._indices = {parameter: i for i, parameter in enumerate(inner.fsdp_params)}
        self._default_comm = inner._reduce_scatter_comm
        self._present: list[int] = []
        self._is_told = hasattr(inner, "_take_unsharded_grads_to_reduce")
        self.allocate = self._default_comm.allocate

    def _take_unsharded_grads_to_reduce(self) -> object:
        taken = self._stock._take_unsharded_grads_to_reduce(self._inner)
        self._present = [self._indices[parameter] for parameter in taken[0]]
        return taken

    def _foresee(self) -> list[int]:
        """The parameters whose gradients post_backward is about to reduce, in its order."""
        inner, views = self._inner, self._group.parameters
        zero_filled = getattr(inner, "reduce_scatter_unused_params", False)

        def is_present(i: int) -> bool:
            unsharded = getattr(inner.fsdp_params[i], "_unsharded_param", None)
            return unsharded is not None and (
                views[i].has_unreduced_gradient or (zero_filled and unsharded.requires_grad)
            )

        order = getattr(inner, "_reduce_scatter_param_indices", range(len(views)))
        return list(filter(is_present, order))

    def post_backward(self, *unused: object) -> None:
        inner = self._inner
        if self._is_dry_run():
            self._stock.post_backward(inner, *unused)
            return
        _refuse_capture(inner.device)
        outer_comm = inner._reduce_scatter_comm
        if outer_comm is not self._default_comm:
            self._group.check_setters(weights=False, grads=True)
        self._present = self._foresee() if inner.reduce_grads and not self._is_told else []
        inner._reduce_scatter_comm = self
        with paused(self._has_exact_gradient):
            try:
                self._stock.post_backward(inner, *unused)
            finally:
                inner._reduce_scatter_comm = outer_comm
            if self._present and inner.all_reduce_grads and (replicas := self._group.replica_group):
                self._scatter.count_all_reduce(replicas, self._present)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: object,
        async_op: bool = False,
    ) -> object:
        if op == dist.ReduceOp.SUM:
            divisor = 1
        elif op == dist.ReduceOp.AVG:
            divisor = group.size()
        else:
            divisor = self._inner.gradient_divide_factor
        if self._scatter.run(output_tensor, input_tensor, group, self._present, divisor):
            return None
        with paused():
            return self._default_comm(output_tensor, input_tensor, group, op, async_op)


def remove(group: Group) -> None:
    for name in GatherHook.overrides + ScatterHook.overrides:
        vars(group.inner).pop(name, None)
