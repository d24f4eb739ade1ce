"""All use of FSDP2's private names: views of its parameters and groups, and the two hooks.

Versions are told apart by the names that they have. Nothing of FSDP2 is imported before the first
call, since that takes longer than importing this package.
"""

from __future__ import annotations

import copy
import importlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import increment_version

from fp8comm import _C

SUPPORTED = "2.11 to 2.16"

_GROUP_NAMES = """
    _all_gather_comm _all_gather_output _all_gather_process_group _all_gather_result
    _reduce_scatter_comm _sharded_state _to_sharded _to_unsharded _training_state all_reduce_grads
    comm_ctx device device_handle finalize_backward fsdp_params gradient_divide_factor lazy_init
    modules post_backward post_forward_mesh_info reduce_grads unshard unshard_async_op
    unshard_in_backward wait_for_unshard
"""
_PARAMETER_NAMES = """
    _module_info _orig_size _sharded_param_data _unsharded_inner_tensors all_gather_outputs
    fsdp_placement init_all_gather_outputs init_dtype_attrs init_unsharded_param is_dtensor
    mp_policy offload_to_cpu padded_sharded_param_size sharded_param sharded_state
"""

# The setter that puts each of FSDP2's own collectives in place, by the start of its class's name.
_INSTALLED_BY = {
    "ProcessGroupAlloc": "set_allocate_memory_from_process_group_for_comm",
    "SymmMem": "set_symm_mem_for_comm",
}

_shard_of = attrgetter("_sharded_param_data")
_status_of = attrgetter("sharded_param.requires_grad", "sharded_param.is_meta")


def _first(owner: object, *names: str) -> Any:  # noqa: ANN401
    """The attribute by the first of `names` that this PyTorch has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise NotImplementedError(
        f"fsdp.enable: FSDP2 in PyTorch {torch.__version__} has no {type(owner).__name__}."
        f"{names[0]}; fp8comm supports PyTorch {SUPPORTED}"
    )


def _require(owner: object, names: str) -> None:
    for name in names.split():
        _first(owner, name)


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise RuntimeError(
        f"fsdp.enable: {name} was cast, or switched to or from FP8, between a forward and its "
        "backward, whose gradient would be lost; do that between steps"
    )


class Parameter:
    """One parameter of a group. "Whole" is what the group gathers, which under TP is a part."""

    def __init__(self, inner: Any) -> None:  # noqa: ANN401
        _require(inner, _PARAMETER_NAMES)
        self._inner = inner
        self.shape: torch.Size = inner._orig_size
        self.dim: int = inner.fsdp_placement.dim
        self.offloaded: bool = inner.offload_to_cpu
        info = inner._module_info
        # More than one if it is tied.
        self.holders: list[tuple[nn.Module, str]] = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ]

    @property
    def master(self) -> torch.Tensor:
        """The local shard as the optimizer sees it, which may be of a subclass."""
        local: torch.Tensor = self._inner.sharded_param._local_tensor
        return local

    @property
    def trainable(self) -> bool:
        return bool(self._inner.sharded_param.requires_grad)

    def _with_dtypes(self) -> Any:  # noqa: ANN401
        # FSDP2 settles its dtypes in the first forward.
        settled = copy.copy(self._inner)
        settled.init_dtype_attrs(settled.mp_policy)
        return settled

    @property
    def unsharded_dtype(self) -> torch.dtype:
        return self._with_dtypes().param_dtype or self.master.dtype

    @property
    def reduce_dtype(self) -> torch.dtype:
        settled = self._with_dtypes()
        wanted = getattr(settled, "unsharded_grad_dtype", settled.reduce_dtype)
        return wanted or self.unsharded_dtype

    @property
    def has_unreduced_gradient(self) -> bool:
        unsharded = getattr(self._inner, "_unsharded_param", None)
        accumulated = getattr(self._inner, "unsharded_accumulated_grad", None)
        return unsharded is not None and (unsharded.grad is not None or accumulated is not None)

    @property
    def was_cast(self) -> bool:
        """Whether it has an unsharded parameter, and in another dtype than it should now have."""
        outputs = self._inner.all_gather_outputs
        return bool(outputs) and outputs[0].dtype != self.unsharded_dtype

    def model_parallel_groups(self) -> list[dist.ProcessGroup]:
        if not self._inner.is_dtensor:
            return []
        mesh = _first(self._inner, "_unsharded_dtensor_spec", "_tp_spec").mesh
        data_parallel = getattr(self._inner, "_dp_dim_indices", ())
        dims = (dim for dim in range(mesh.ndim) if dim not in data_parallel)
        return [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]

    def invalidate_saved(self) -> None:
        """Makes autograd refuse a backward that needs the weight of a forward before now."""
        if hasattr(self._inner, "_unsharded_param"):
            increment_version([self._inner._unsharded_param, *self._inner.all_gather_outputs])

    def forget_unsharded(self, name: str) -> None:
        """The next unshard, FSDP2's or ours, makes the unsharded parameter anew."""
        # An earlier forward's backward would read freed memory, and nothing reduce its gradient.
        self.invalidate_saved()
        old = vars(self._inner).pop("_unsharded_param", None)
        if old is not None and old.requires_grad:
            old.register_hook(partial(_refuse_gradient, name))
        self._inner.all_gather_outputs = []
        self._inner._unsharded_inner_tensors = []

    def output(
        self,
        dtype: torch.dtype,
        ranks: int,
        wrap: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The flat memory behind the unsharded parameter, which it makes if there is none.

        wrap: from that memory to the tensor that modules should see.
        """
        inner = self._inner
        padded = inner.padded_sharded_param_size.numel()
        inner.init_all_gather_outputs([padded], [dtype], ranks, inner.device)
        memory: torch.Tensor = inner.all_gather_outputs[0]
        if not hasattr(inner, "_unsharded_param"):
            inner.all_gather_outputs = [wrap(memory) if wrap else memory]
            sharded = inner.sharded_param
            # The stand-in hides a subclass's own all-gather hooks, whose first half has not run.
            inner.sharded_param = SimpleNamespace(_local_tensor=None, requires_grad=self.trainable)
            try:
                inner.init_unsharded_param()
            finally:
                inner.sharded_param, inner.all_gather_outputs = sharded, [memory]
        return memory


# A gather in flight, or one that starts only when it is given its outputs.
Started = _C.Message | Callable[[list[torch.Tensor]], _C.Message]


class Gather(Protocol):
    def start(
        self, shards: list[torch.Tensor], generation: int, replay: bool, stream: torch.Stream | None
    ) -> Started: ...
    def finish(self, started: Started) -> list[torch.Tensor]: ...
    def end_step(self) -> None: ...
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

    __slots__ = ("all_gather_output", "message", "replay", "stream")
    all_gather_work = None

    def __init__(
        self, message: Started, replay: bool, stream: torch.Stream | None, empty: torch.Tensor
    ) -> None:
        self.message, self.replay, self.stream = message, replay, stream
        self.all_gather_output = empty

    @property
    def event(self) -> torch.Event | None:
        """FSDP2 waits for it before it drops this, which is rare enough to record it late."""
        return None if self.stream is None else self.stream.record_event()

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


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "fsdp.enable: the stream is capturing a CUDA graph, which cannot hold a unit's "
            "collectives; capture only what runs between FSDP2's hooks"
        )


class _GatherHook:
    def __init__(self, group: Group, gather: Gather) -> None:
        inner = self._inner = group.inner
        self._group, self._gather, self._stock = group, gather, type(inner)
        # Looking up an enum's member is slow.
        states = type(inner._training_state)
        self._forward, self._pre_backward = states.FORWARD, states.PRE_BACKWARD
        self._sharded = type(inner._sharded_state).SHARDED
        self._default_comm = inner._all_gather_comm
        self._watch = _ShardWatch(inner)
        self._settled: tuple[object, object] = (None, None)
        self._swap: _Swap | None = None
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
            if in_backward or not (isinstance(pending, _Pending) and pending.replay):
                return
            # A backward prefetch that nothing used has an earlier forward's scales.
            if (event := pending.event) is not None:
                inner.device_handle.current_stream().wait_event(event)
            inner._all_gather_result = pending = None
        if inner._sharded_state is not self._sharded:
            self._regather(async_op)
            return
        if state is self._pre_backward and not inner.unshard_in_backward:
            return
        if inner._all_gather_comm is not self._default_comm:
            self._group.check_setters(weights=True, grads=False)
        # An exception can leave the state behind, and a forward inside backward may be a new one.
        replay = in_backward and state is self._pre_backward
        stream = self._side_stream(state, async_op) if self._overlaps else None
        message = self._gather.start(*self._watch.look(), replay, stream)
        inner._all_gather_result = _Pending(message, replay, stream, inner._all_gather_output)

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

    def _regather(self, async_op: bool) -> None:
        """Does nothing if the group is unsharded."""
        self._stock.unshard(self._inner, async_op)
        if self._inner._all_gather_result is not None:
            self._gather.count_regather(self._inner._all_gather_process_group)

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
        outputs = self._gather.finish(pending.message)
        if self._swap is None or self._swap.outputs is not outputs:
            self._swap = _Swap(self._group, outputs)
        self._swap.to_unsharded()
        inner._all_gather_result = None
        if in_forward and pending.stream is not None:
            # Dropping it now would make the next unit's gather wait for this decode.
            context.all_gather_state = pending

    def _to_sharded(self) -> None:
        if self._swap is None or not self._swap.to_sharded():
            self._stock._to_sharded(self._inner)

    def finalize_backward(self) -> None:
        self._stock.finalize_backward(self._inner)
        self._gather.end_step()


class _ScatterHook:
    """It is the group's ReduceScatter for the length of each post_backward."""

    def __init__(self, group: Group, scatter: Scatter) -> None:
        inner = self._inner = group.inner
        self._group, self._scatter, self._stock = group, scatter, type(inner)
        self._indices = {parameter: i for i, parameter in enumerate(inner.fsdp_params)}
        self._default_comm = inner._reduce_scatter_comm
        self._present: list[int] = []
        self.allocate = self._default_comm.allocate
        self.is_told = hasattr(inner, "_take_unsharded_grads_to_reduce")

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
        _refuse_capture(inner.device)
        outer_comm = inner._reduce_scatter_comm
        if outer_comm is not self._default_comm:
            self._group.check_setters(weights=False, grads=True)
        self._present = self._foresee() if inner.reduce_grads and not self.is_told else []
        inner._reduce_scatter_comm = self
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
        return self._default_comm(output_tensor, input_tensor, group, op, async_op)


class Group:
    """One of FSDP2's parameter groups: a unit."""

    def __init__(self, inner: Any) -> None:  # noqa: ANN401
        _require(inner, _GROUP_NAMES)
        self.inner = inner
        self.parameters = [Parameter(parameter) for parameter in inner.fsdp_params]
        self.modules: Sequence[nn.Module] = inner.modules
        self.device: torch.device = inner.device
        self.process_group: dist.ProcessGroup = inner.mesh_info.shard_process_group
        replicas = getattr(inner.mesh_info, "replicate_process_group", None)
        self.replica_group: dist.ProcessGroup | None = (
            replicas if replicas is not None and replicas.size() > 1 else None
        )

    @property
    def replica(self) -> int:
        return self.replica_group.rank() if self.replica_group else 0

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self.inner.post_forward_mesh_info not in (None, self.inner.mesh_info)

    @property
    def is_running(self) -> bool:
        return bool(self.inner._training_state.name != "IDLE")

    @property
    def gather(self) -> Gather | None:
        hook = getattr(vars(self.inner).get("finalize_backward"), "__self__", None)
        return hook._gather if isinstance(hook, _GatherHook) else None

    def check_setters(self, weights: bool, grads: bool) -> None:
        """Raises if a setter has replaced the collective of a direction that is asked for."""
        inner = self.inner
        for asked, direction, comm, custom in (
            (weights, "weights", inner._all_gather_comm, "set_custom_all_gather"),
            (grads, "grads", inner._reduce_scatter_comm, "set_custom_reduce_scatter"),
        ):
            kind = type(comm)
            builtin = kind.__name__ if kind.__module__.startswith("torch.") else ""
            if asked and not builtin.startswith("Default"):
                known = (name for start, name in _INSTALLED_BY.items() if builtin.startswith(start))
                raise conflict(next(known, custom), direction)

    def reshard(self) -> None:
        self.inner.wait_for_unshard()
        self.inner._to_sharded()

    def hook(self, gather: Gather | None, scatter: Scatter | None) -> None:
        """Replaces any earlier hooks. None leaves a direction to FSDP2."""
        gathering = ["lazy_init", "unshard", "wait_for_unshard", "_to_sharded", "finalize_backward"]
        scattering = ["post_backward", "_take_unsharded_grads_to_reduce"]
        for name in gathering + scattering:
            vars(self.inner).pop(name, None)
        if gather is not None:
            self._override(_GatherHook(self, gather), gathering)
        if scatter is not None:
            hook = _ScatterHook(self, scatter)
            self._override(hook, scattering if hook.is_told else scattering[:1])

    def _override(self, hook: object, names: Iterable[str]) -> None:
        for name in names:
            setattr(self.inner, name, getattr(hook, name))


def conflict(setter: str, direction: str) -> ValueError:
    return ValueError(
        f"fsdp.enable: {setter} cannot be combined with FP8 {direction}, which travel in "
        f"fp8comm's own buffers and collectives; leave it out, or enable with {direction}=None"
    )


def groups_of(modules: Iterable[nn.Module]) -> list[Group]:
    """The groups that shard parameters, each once. Those of replicate() shard none."""
    from torch.distributed.fsdp import FSDPModule

    found: dict[Any, None] = {}
    for module in modules:
        if isinstance(module, FSDPModule):
            state = _first(module, "_get_fsdp_state")()
            inners = _first(state, "_fsdp_param_groups", "_fsdp_param_group")
            for inner in inners if isinstance(inners, list) else [inners]:
                if inner is not None and _first(inner, "mesh_info").shard_mesh_dim is not None:
                    found[inner] = None
    return [Group(inner) for inner in found]


def check_hooks_run_eagerly() -> None:
    """Older versions can trace their hooks, and then manage the unsharded memory differently."""
    common = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_common")
    if getattr(common, "compiled_autograd_enabled", bool)():
        raise NotImplementedError(
            "fsdp.enable: compiled autograd traces FSDP2's hooks, and cannot trace fp8comm's; "
            "compile the blocks only, or enable with weights=None and grads=None"
        )
