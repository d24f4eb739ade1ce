"""The hooks on an FSDP2 group's reduction of gradients."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Protocol

import torch
import torch.distributed as dist

from fp8comm._compat.fsdp.all_reduce_hook import AllReduce, AllReduceHook
from fp8comm._compat.fsdp.group import Group
from fp8comm._compat.fsdp.hook import Hook
from fp8comm._compress import paused


class Scatter(Protocol):
    def run(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        group: dist.ProcessGroup,
        present: list[int],
        divisor: float,
    ) -> bool: ...


class StockScatterHook(Hook):
    """Leaves the reductions to FSDP2, but keeps compress away from them."""

    overrides = ("post_backward",)

    def post_backward(self, *unused: object) -> None:
        with paused():
            self._stock.post_backward(self._inner, *unused)


class ScatterHook(Hook):
    """For the length of each post_backward, it replaces the reduce-scatter and the all-reduce."""

    overrides = ("post_backward", "_take_unsharded_grads_to_reduce")

    def __init__(
        self, group: Group, scatter: Scatter, all_reduce: AllReduce | None, has_exact_gradient: bool
    ) -> None:
        """has_exact_gradient: a user's all-reduce would hold one, which compress must not round."""
        super().__init__(group)
        inner = group.inner
        self._scatter, self._has_exact_gradient = scatter, has_exact_gradient
        self._indices = {parameter: i for i, parameter in enumerate(inner.fsdp_params)}
        self._default_comm = inner._reduce_scatter_comm
        self._present: list[int] = []
        self._fsdp_lists_present = hasattr(inner, "_take_unsharded_grads_to_reduce")
        self._all_reduce = all_reduce and AllReduceHook(group, all_reduce, lambda: self._present)
        self.allocate = self._default_comm.allocate

    def _take_unsharded_grads_to_reduce(self) -> object:
        taken = self._stock._take_unsharded_grads_to_reduce(self._inner)
        self._present = [self._indices[parameter] for parameter in taken[0]]
        return taken

    def _predict_present(self) -> list[int]:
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
        if self._is_fake():
            self._stock.post_backward(inner, *unused)
            return
        outer_comm = inner._reduce_scatter_comm
        if outer_comm is not self._default_comm:
            self._group.check_setters(weights=False, grads=True)
        self._present = (
            self._predict_present() if inner.reduce_grads and not self._fsdp_lists_present else []
        )
        all_reduce = self._all_reduce if inner.reduce_grads and inner.all_reduce_grads else None
        if self._group.is_sharded:
            inner._reduce_scatter_comm = self
        try:
            with (
                paused(self._has_exact_gradient),
                all_reduce.installed() if all_reduce else nullcontext(),
            ):
                self._stock.post_backward(inner, *unused)
        finally:
            inner._reduce_scatter_comm = outer_comm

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
