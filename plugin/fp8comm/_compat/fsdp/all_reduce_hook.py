"""Takes over the all-reduce of an FSDP2 group among its replicas.

FSDP2 makes that call on its all-reduce stream. It has ordered that stream after the reduce-scatter,
and holds the buffer until an event that it records there after the call. So a replacement that
works in place and on the current stream needs no stream, event or reference of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.overrides import TorchFunctionMode

from fp8comm._compat.fsdp.group import Group
from fp8comm._compress import paused


class AllReduce(Protocol):
    def run(self, x: torch.Tensor, present: list[int], op: str) -> bool: ...
    def count_custom(self, present: list[int]) -> None: ...


def has_all_reduce_setter(group: Group) -> bool:
    """From 2.16 on, a group has an AllReduce. Before, it calls torch.distributed.all_reduce."""
    return hasattr(group.inner, "_all_reduce_comm")


class _Interceptor(TorchFunctionMode):
    """Hands `hook` this thread's first all_reduce among `replicas`. Later ones are the user's."""

    def __init__(self, replicas: dist.ProcessGroup | None, hook: AllReduceHook) -> None:
        super().__init__()
        self._replicas, self._hook = replicas, hook

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        is_among_replicas = (
            func is distributed_c10d.all_reduce and kwargs["group"] is self._replicas
        )
        if not is_among_replicas or self._hook.was_called:
            return func(*args, **kwargs)
        self._hook(args[0], kwargs["group"], kwargs["op"])
        return None


class AllReduceHook:
    def __init__(
        self, group: Group, all_reduce: AllReduce, present: Callable[[], list[int]]
    ) -> None:
        """present: gives the parameters whose gradients the running post_backward reduces."""
        self._group, self._all_reduce, self._present = group, all_reduce, present
        self.was_called = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Holds one post_backward that ends in an all-reduce if it has any gradient."""
        self.was_called = False
        with ExitStack() as stack:
            if not self._group.has_custom_all_reduce:
                self._install(stack)
            yield
        # The user has set an all-reduce, or has replaced torch.distributed's function.
        if not self.was_called and self._present():
            self._all_reduce.count_custom(self._present())

    def _install(self, stack: ExitStack) -> None:
        inner = self._group.inner
        if has_all_reduce_setter(self._group):
            stack.callback(setattr, inner, "_all_reduce_comm", inner._all_reduce_comm)
            inner._all_reduce_comm = self
            return
        # A loss of a tensor subclass may have switched modes off for the whole backward.
        if torch._C._is_torch_function_all_disabled():
            stack.enter_context(torch._C._EnableTorchFunction())
            stack.enter_context(torch._C.DisableTorchFunctionSubclass())
        stack.enter_context(_Interceptor(self._group.replica_group, self))

    def __call__(self, tensor: torch.Tensor, group: dist.ProcessGroup, op: Any) -> None:  # noqa: ANN401
        self.was_called = True
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError(
                f"fsdp.enable: FSDP2 all-reduces with {op}; fp8comm takes SUM or AVG"
            )
        name = "avg" if op == dist.ReduceOp.AVG else "sum"
        if not self._all_reduce.run(tensor, self._present(), name):
            with paused():
                dist.all_reduce(tensor, op=op, group=group)
