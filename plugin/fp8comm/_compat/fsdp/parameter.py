"""A view of one of FSDP2's parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import increment_version

from fp8comm._compat.dtensor import local_of
from fp8comm._compat.fsdp.versions import first_attribute, require_attributes
from fp8comm._compat.parts import Part, part_of
from fp8comm._compat.torchao import is_wrapped

_PARAMETER_NAMES = """
    _module_info _orig_size _sharded_param_data _unsharded_inner_tensors all_gather_outputs
    fsdp_placement init_all_gather_outputs init_dtype_attrs init_unsharded_param is_dtensor
    mp_policy offload_to_cpu padded_sharded_param_size sharded_param sharded_state
"""


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise RuntimeError(
        f"fsdp.enable: {name} was cast, or switched to or from FP8, between a forward and its "
        "backward, whose gradient would be lost; do that between steps"
    )


class Parameter:
    """One parameter of a group. "Whole" is what the group gathers, which under TP is a part."""

    def __init__(self, inner: Any) -> None:  # noqa: ANN401
        require_attributes(inner, _PARAMETER_NAMES)
        self.inner = inner
        self.shape: torch.Size = inner._orig_size
        self.global_shape: torch.Size = inner.sharded_param.shape
        self.padded_shard_shape: torch.Size = inner.padded_sharded_param_size
        self.padded_shard_numel = self.padded_shard_shape.numel()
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

    @property
    def is_dtensor(self) -> bool:
        """Whether it stays a DTensor when unsharded, as under tensor or expert parallelism."""
        return bool(self.inner.is_dtensor)

    @cached_property
    def part(self) -> Part:
        inner = self.inner
        if not self.is_dtensor:
            return part_of(self.shape, None)
        spec = first_attribute(inner, "_unsharded_dtensor_spec", "_tp_spec")
        return part_of(self.shape, spec, getattr(inner, "_dp_dim_indices", ()))

    @property
    def is_split_unevenly(self) -> bool:
        """Whether the wholes of its model-parallel ranks differ in shape."""
        return self.part.is_uneven

    def as_largest_part(self, ranks: int) -> Parameter:
        """A view with the shapes that it has on its first peer, among `ranks` that shard it."""
        view, padded = copy.copy(self), list(self.part.largest_shape)
        padded[self.dim] = -(-padded[self.dim] // ranks)
        view.shape, view.padded_shard_shape = self.part.largest_shape, torch.Size(padded)
        view.padded_shard_numel = view.padded_shard_shape.numel()
        return view

    @property
    def unsharded_tensors(self) -> list[torch.Tensor]:
        """The unsharded tensors, of which autograd may have saved views."""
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

    @property
    def unsharded_local(self) -> torch.Tensor | None:
        """The unsharded parameter, if there is one, or what it holds if it is a DTensor."""
        local: torch.Tensor | None = local_of(getattr(self.inner, "_unsharded_param", None))
        return local

    def set_unsharded_aside(self, name: str) -> Callable[[], None]:
        """As forget_unsharded(), but the function that it returns undoes that."""
        fields = vars(self.inner)
        names = ("_unsharded_param", "all_gather_outputs", "_unsharded_inner_tensors")
        held = {key: fields.pop(key) for key in names if key in fields}
        self.inner.all_gather_outputs, self.inner._unsharded_inner_tensors = [], []

        def put_back() -> None:
            self.forget_unsharded(name)
            fields.update(held)

        return put_back

    def free_on_reshard(self, tensor: torch.Tensor) -> None:
        """Frees its storage with that of output(), until forget_unsharded()."""
        self.inner._unsharded_inner_tensors = [tensor]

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
