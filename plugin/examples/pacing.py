"""A slow link for ranks on the CPU: Linux paces what Gloo sends over loopback."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

# SO_MAX_PACING_RATE of <asm-generic/socket.h>, which Python does not name, and its "no limit".
_MAX_PACING_RATE, _UNLIMITED = 47, -1


def _sockets() -> Iterator[socket.socket]:
    """A second handle on each that this process has open."""
    for name in os.listdir("/proc/self/fd"):
        # The listing's own descriptor is closed by now.
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                yield socket.socket(fileno=os.dup(int(name)))


@contextmanager
def limited_to(megabits: int) -> Iterator[None]:
    """Within it, each TCP connection that this process already has sends so many a second."""
    with ExitStack() as stack:
        handles = [stack.enter_context(each) for each in _sockets()]
        for each in (each for each in handles if each.proto == socket.IPPROTO_TCP):
            each.setsockopt(socket.SOL_SOCKET, _MAX_PACING_RATE, megabits * 10**6 // 8)
            stack.callback(each.setsockopt, socket.SOL_SOCKET, _MAX_PACING_RATE, _UNLIMITED)
        yield


class _ReduceScatter:
    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp.RedOpType,
    ) -> None:
        sent = input_tensor.view(group.size(), -1)
        parts = sent.clone()
        others = [rank for rank in range(group.size()) if rank != group.rank()]
        # Gloo announces a receive to the sender, and that must not queue behind this rank's data.
        works = [group.recv([parts[rank]], rank, 0) for rank in others]
        works += [group.send([sent[rank]], rank, 0) for rank in others]
        for work in works:
            work.wait()
        reduce = torch.mean if op == dist.ReduceOp.AVG else torch.sum
        reduce(parts, 0, out=output_tensor)


def reduce_with_nccls_bytes(model: nn.Module) -> None:
    """Gloo's own reduce-scatter sends twice as many, which would flatter FP8."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_reduce_scatter(_ReduceScatter())  # type: ignore[arg-type]
