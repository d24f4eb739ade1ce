"""The collectives that are timed on real and on emulated machines, in the default group."""

from collections.abc import Callable

import torch
import torch.distributed as dist

import fp8comm
from published import Call

COLLECTIVES = (Call.ALL_GATHER, Call.REDUCE_SCATTER, Call.ALL_REDUCE)
COLUMNS = 4096


def random_tensor(size: int, device: torch.device) -> torch.Tensor:
    """Of about `size` bytes, with as many rows for each rank."""
    ranks = dist.get_world_size()
    rows = max(1, round(size / (2 * COLUMNS * ranks))) * ranks
    return torch.randn(rows, COLUMNS, dtype=torch.bfloat16, device=device)


def _shard_of(whole: torch.Tensor) -> torch.Tensor:
    return whole.chunk(dist.get_world_size())[dist.get_rank()]


def stock(call: Call, whole: torch.Tensor) -> Callable[[], object]:
    shard = _shard_of(whole)
    if call is Call.ALL_GATHER:
        return lambda: dist.all_gather_into_tensor(whole, shard)
    if call is Call.ALL_REDUCE:
        return lambda: dist.all_reduce(whole)
    if call is Call.REDUCE_SCATTER:
        part = torch.empty_like(shard)
        return lambda: dist.reduce_scatter_tensor(part, whole)
    received = torch.empty_like(whole)
    return lambda: dist.all_to_all_single(received, whole)


def ours(call: Call, whole: torch.Tensor) -> Callable[[], torch.Tensor]:
    shard = _shard_of(whole)
    return {
        Call.ALL_GATHER: lambda: fp8comm.all_gather(shard),
        Call.REDUCE_SCATTER: lambda: fp8comm.reduce_scatter(whole),
        # Repeated sums in place would overflow.
        Call.ALL_REDUCE: lambda: fp8comm.all_reduce(whole, op="avg"),
    }[call]
