"""A view of one of FSDP2's parameter groups, and the search for them in a model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.autograd.graph import increment_version

from fp8comm._compat.fsdp.parameter import Parameter
from fp8comm._compat.fsdp.versions import first_attribute, require_attributes

_GROUP_NAMES = """
    _all_gather_comm _all_gather_output _all_gather_result _reduce_scatter_comm _sharded_state
    _to_sharded _to_unsharded _training_state all_reduce_grads comm_ctx device device_handle
    fsdp_params gradient_divide_factor lazy_init mesh_info modules post_backward post_forward
    post_forward_mesh_info reduce_grads unshard unshard_async_op unshard_in_backward
    wait_for_unshard
"""

# The setter that puts each of FSDP2's own collectives in place, by the start of its class's name.
_INSTALLED_BY = {
    "ProcessGroupAlloc": "set_allocate_memory_from_process_group_for_comm",
    "SymmMem": "set_symm_mem_for_comm",
}


def _adopt_replaced_parameters(inner: Any) -> None:  # noqa: ANN401
    """A loader may assign new parameters, which FSDP2 would notice only in the first forward."""
    is_sharded = inner._sharded_state.name == "SHARDED"
    if is_sharded and not first_attribute(inner, "_reset_sharded_params"):
        for parameter in inner.fsdp_params:
            info = parameter._module_info
            if getattr(info.module, info.param_name) is not parameter.sharded_param:
                parameter.reset_sharded_param()


class Group:
    """One of FSDP2's parameter groups: a unit."""

    def __init__(self, inner: Any) -> None:  # noqa: ANN401
        require_attributes(inner, _GROUP_NAMES)
        self.inner = inner
        _adopt_replaced_parameters(inner)
        self.parameters = [Parameter(parameter) for parameter in inner.fsdp_params]
        self.modules: Sequence[nn.Module] = inner.modules
        self.device: torch.device = inner.device
        # It is False under replicate(), which neither gathers nor reduce-scatters.
        self.is_sharded: bool = inner.mesh_info.shard_mesh_dim is not None
        if self.is_sharded:
            require_attributes(inner, "_all_gather_process_group")
        self.ranks = self.process_group.size() if self.is_sharded else 1
        replicas = getattr(inner.mesh_info, "replicate_process_group", None)
        self.replica_group: dist.ProcessGroup | None = (
            replicas if replicas is not None and replicas.size() > 1 else None
        )

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The ranks that shard it. Only a sharded group has them."""
        group: dist.ProcessGroup = self.inner.mesh_info.shard_process_group
        return group

    @property
    def data_parallel_groups(self) -> list[dist.ProcessGroup]:
        """That of the shards and that of the replicas, where they have several ranks."""
        shards = [self.process_group] if self.ranks > 1 else []
        return shards + ([self.replica_group] if self.replica_group else [])

    @property
    def shard(self) -> int:
        return self.process_group.rank() if self.is_sharded else 0

    @property
    def replica(self) -> int:
        return self.replica_group.rank() if self.replica_group else 0

    @property
    def has_custom_all_reduce(self) -> bool:
        """Whether set_custom_all_reduce, which PyTorch has from 2.16, has replaced FSDP2's."""
        comm = getattr(self.inner, "_all_reduce_comm", None)
        return comm is not None and not _builtin_name(comm).startswith("Default")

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

    def keep_alive(self, tensors: Iterable[torch.Tensor]) -> None:
        """For as long as FSDP2 keeps the group."""
        vars(self.inner).setdefault("_fp8comm_tensors", set()).update(tensors)

    def ranks_of_backward_gather(self, roots: Collection[nn.Module]) -> int:
        """It is 1 if backward gathers nothing. `roots` are FSDP2's roots, which it finds late."""
        mesh = self.inner.post_forward_mesh_info
        state = _state_of(self.modules[0])
        will_be_root = state._is_root is None and self.modules[0] in roots
        stays_unsharded = mesh is None or (will_be_root and state._auto_reshard_after_forward)
        return 1 if stays_unsharded or not self.inner.unshard_in_backward else mesh.shard_mesh_size

    @property
    def is_told_to_stay_unsharded(self) -> bool:
        """Whether the user turned off resharding after forward. For a root, FSDP2 does so too."""
        state = _state_of(self.modules[0])
        by_choice = state._is_root and state._auto_reshard_after_forward
        return self.inner.post_forward_mesh_info is None and not by_choice

    def end_failed_forward(self) -> None:
        """Resets the state that a forward which raised has left. No forward may be running."""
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
            builtin = _builtin_name(comm)
            if asked and self.is_sharded and not builtin.startswith("Default"):
                known = (name for start, name in _INSTALLED_BY.items() if builtin.startswith(start))
                raise conflict(next(known, custom), direction)

    def restore_methods(self, names: Iterable[str]) -> None:
        """Removes any hooks' overrides of them."""
        for name in names:
            vars(self.inner).pop(name, None)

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


def _builtin_name(comm: object) -> str:
    """The name of its class if that is one of PyTorch's, and otherwise ""."""
    kind = type(comm)
    return kind.__name__ if kind.__module__.startswith("torch.") else ""


def conflict(setter: str, direction: str) -> ValueError:
    return ValueError(
        f"fsdp.enable: {setter} cannot be combined with FP8 {direction}, which travel in "
        f"fp8comm's own buffers and collectives; leave it out, or enable with {direction}=None"
    )


def _state_of(module: nn.Module) -> Any:  # noqa: ANN401
    return first_attribute(module, "_get_fsdp_state")()


def is_replicated(module: nn.Module) -> bool:
    """Whether it was given to the replicate() that is built on FSDP2."""
    from torch.distributed._composable.replicate_with_fsdp import ReplicateModule

    return isinstance(module, ReplicateModule)


def roots_of(model: nn.Module) -> set[nn.Module]:
    """The outermost modules in it that were given to fully_shard."""
    from torch.distributed.fsdp import FSDPModule

    if isinstance(model, FSDPModule) and not is_replicated(model):
        return {model}
    return {root for child in model.children() for root in roots_of(child)}


def groups_of(modules: Iterable[nn.Module]) -> list[Group]:
    """The groups of fully_shard and of replicate(), each once."""
    from torch.distributed.fsdp import FSDPModule

    found: dict[Any, None] = {}
    for module in modules:
        if isinstance(module, FSDPModule):
            inners = first_attribute(_state_of(module), "_fsdp_param_groups", "_fsdp_param_group")
            for inner in inners if isinstance(inners, list) else [inners]:
                if inner is not None:
                    found[inner] = None
    return [Group(inner) for inner in found]
