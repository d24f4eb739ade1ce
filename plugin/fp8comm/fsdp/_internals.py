"""Views of FSDP2's parameters and groups. Only they and _hooks.py use its private names.

Versions are told apart by the names that they have. Nothing of FSDP2 is imported before the first
call, since that takes longer than importing this package.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.autograd.graph import increment_version

from fp8comm._torchao import is_wrapped

SUPPORTED = "2.11 to 2.16"

_GROUP_NAMES = """
    _all_gather_comm _all_gather_output _all_gather_process_group _all_gather_result
    _reduce_scatter_comm _sharded_state _to_sharded _to_unsharded _training_state all_reduce_grads
    comm_ctx device device_handle fsdp_params gradient_divide_factor lazy_init
    modules post_backward post_forward post_forward_mesh_info reduce_grads unshard unshard_async_op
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
        self.inner = inner
        self.shape: torch.Size = inner._orig_size
        self.global_shape: torch.Size = inner.sharded_param.shape
        self.padded_shard_numel: int = inner.padded_sharded_param_size.numel()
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
        local: torch.Tensor = self.inner.sharded_param._local_tensor
        return local

    @property
    def is_subclass(self) -> bool:
        """Whether only its own code can gather it. torchao's FP8 wrapper holds a plain tensor."""
        master = self.master
        if is_wrapped(master) or isinstance(master, FakeTensor):
            return False
        dispatches = type(master).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return dispatches or hasattr(master, "fsdp_pre_all_gather")

    @property
    def trainable(self) -> bool:
        return bool(self.inner.sharded_param.requires_grad)

    def _with_dtypes(self) -> Any:  # noqa: ANN401
        # FSDP2 settles its dtypes in the first forward.
        settled = copy.copy(self.inner)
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
        unsharded = getattr(self.inner, "_unsharded_param", None)
        accumulated = getattr(self.inner, "unsharded_accumulated_grad", None)
        return unsharded is not None and (unsharded.grad is not None or accumulated is not None)

    @property
    def was_cast(self) -> bool:
        """Whether it has an unsharded parameter, and in another dtype than it should now have."""
        outputs = self.inner.all_gather_outputs
        return bool(outputs) and outputs[0].dtype != self.unsharded_dtype

    def model_parallel_groups(self) -> list[dist.ProcessGroup]:
        if not self.inner.is_dtensor:
            return []
        mesh = _first(self.inner, "_unsharded_dtensor_spec", "_tp_spec").mesh
        data_parallel = getattr(self.inner, "_dp_dim_indices", ())
        dims = (dim for dim in range(mesh.ndim) if dim not in data_parallel)
        return [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]

    @property
    def unsharded_tensors(self) -> list[torch.Tensor]:
        """Those of which autograd may have saved views."""
        if not hasattr(self.inner, "_unsharded_param"):
            return []
        tensors = [self.inner._unsharded_param, *self.inner.all_gather_outputs]
        return [tensor for tensor in tensors if not tensor.is_inference()]

    def forget_unsharded(self, name: str) -> None:
        """The next unshard, FSDP2's or ours, makes the unsharded parameter anew."""
        # An earlier forward's backward would read freed memory, and nothing reduce its gradient.
        increment_version(self.unsharded_tensors)
        old = vars(self.inner).pop("_unsharded_param", None)
        if old is not None and old.requires_grad:
            old.register_hook(partial(_refuse_gradient, name))
        self.inner.all_gather_outputs = []
        self.inner._unsharded_inner_tensors = []

    def output(
        self,
        dtype: torch.dtype,
        ranks: int,
        wrap: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The flat memory behind the unsharded parameter, which it makes if there is none.

        wrap: from that memory to the tensor that modules should see.
        """
        inner = self.inner
        inner.init_all_gather_outputs([self.padded_shard_numel], [dtype], ranks, inner.device)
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
    def attachment(self) -> Any:  # noqa: ANN401
        """What fp8comm keeps for as long as FSDP2 keeps the group, or None."""
        return vars(self.inner).get("_fp8comm")

    @attachment.setter
    def attachment(self, value: object) -> None:
        self.inner._fp8comm = value

    def ranks_of_backward_gather(self, roots: Collection[nn.Module]) -> int:
        """One if backward gathers nothing. `roots` are those that a first forward will find."""
        mesh = self.inner.post_forward_mesh_info
        state = _state_of(self.modules[0])
        will_be_root = state._is_root is None and self.modules[0] in roots
        stays_unsharded = mesh is None or (will_be_root and state._auto_reshard_after_forward)
        return 1 if stays_unsharded or not self.inner.unshard_in_backward else mesh.shard_mesh_size

    @property
    def is_told_to_stay_unsharded(self) -> bool:
        """After forward. A root also stays so, but by FSDP2's own choice."""
        state = _state_of(self.modules[0])
        by_choice = state._is_root and state._auto_reshard_after_forward
        return self.inner.post_forward_mesh_info is None and not by_choice

    def end_failed_forward(self) -> None:
        """FSDP2 is left in a forward that raised. Call it only where none is running."""
        states = type(self.inner._training_state)
        if self.inner._training_state is states.FORWARD:
            state = _state_of(self.modules[0])
            self.inner._training_state = state._training_state = states.IDLE
            state._state_ctx.iter_forward_root = None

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

    def _unsharded_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for p in self.parameters for tensor in p.unsharded_tensors)

    def invalidate_saved(self) -> None:
        """Makes autograd refuse a backward that needs the weights of a forward before now."""
        increment_version(self._unsharded_tensors())

    def keeping_saved_valid(self) -> AbstractContextManager[None]:
        """At its end, undoes invalidate_saved() for the forwards from before its start."""
        return _unsafe_preserve_version_counter(self._unsharded_tensors())


def conflict(setter: str, direction: str) -> ValueError:
    return ValueError(
        f"fsdp.enable: {setter} cannot be combined with FP8 {direction}, which travel in "
        f"fp8comm's own buffers and collectives; leave it out, or enable with {direction}=None"
    )


def _state_of(module: nn.Module) -> Any:  # noqa: ANN401
    return _first(module, "_get_fsdp_state")()


def roots_of(model: nn.Module) -> set[nn.Module]:
    """The outermost modules in it that were given to fully_shard."""
    from torch.distributed.fsdp import FSDPModule

    if isinstance(model, FSDPModule):
        return {model}
    return {root for child in model.children() for root in roots_of(child)}


def groups_of(modules: Iterable[nn.Module]) -> list[Group]:
    """The groups that shard parameters, each once. Those of replicate() shard none."""
    from torch.distributed.fsdp import FSDPModule

    found: dict[Any, None] = {}
    for module in modules:
        if isinstance(module, FSDPModule):
            inners = _first(_state_of(module), "_fsdp_param_groups", "_fsdp_param_group")
            for inner in inners if isinstance(inners, list) else [inners]:
                if inner is not None and _first(inner, "mesh_info").shard_mesh_dim is not None:
                    found[inner] = None
    return [Group(inner) for inner in found]
