"""One of the self-test's two ranks. It writes a line to its file for each step that it passes."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import fp8comm
from fp8comm import _C
from fp8comm._compat.process_groups import FileStore


def _sample(seed: int) -> torch.Tensor:
    return torch.randn(256, 512, generator=torch.Generator().manual_seed(seed)).bfloat16()


def _require_near(what: str, actual: torch.Tensor, exact: torch.Tensor, limit: float) -> None:
    error = float((actual.cpu().float() - exact.float()).norm() / exact.float().norm())
    if not error < limit:
        raise ArithmeticError(f"{what} has a relative error of {error:.3f}; the limit is {limit}")


def _require_bits(what: str, actual: torch.Tensor, x: torch.Tensor, scaling: str) -> None:
    if not torch.equal(actual.cpu(), fp8comm.quantize(x, scaling).dequantize()):
        raise ArithmeticError(f"{what} with {scaling} scaling differs from a cast on the CPU")


def _casts(device: torch.device) -> None:
    x = _sample(0)
    for scaling in _C.SCALE_GROUPS:
        rounded = fp8comm.quantize(x.to(device), scaling).dequantize()
        _require_near(f"a cast with {scaling} scaling", rounded, x, 0.04)
        _require_bits("a cast", rounded, x, scaling)


def _collectives(device: torch.device, rank: int, transport: str) -> None:
    # A group reads the variable at its first use.
    os.environ["FP8COMM_TRANSPORT"] = transport
    group = dist.new_group()
    assert isinstance(group, dist.ProcessGroup)
    whole = _sample(0)
    shard = whole.chunk(2)[rank].to(device)
    for scaling in _C.SCALE_GROUPS:
        _require_bits("a gather", fp8comm.all_gather(shard, scaling, group=group), whole, scaling)
    total = fp8comm.all_reduce(_sample(rank).to(device), group=group)
    _require_near("an all-reduce", total, _sample(0).float() + _sample(1).float(), 0.06)


def _take_device(kind: str, rank: int) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() == 1:
        # NCCL refuses two ranks of one host on a GPU. As hosts of their own, they share it.
        os.environ["NCCL_HOSTID"] = f"fp8comm-rank-{rank}"
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def main(kind: str, rank: int, folder: Path, timeout: timedelta) -> None:
    with (folder / f"passed-{rank}").open("a", buffering=1) as passed:
        device = _take_device(kind, rank)
        _casts(device)
        print("ok", file=passed)

        store = FileStore(str(folder / "store"), 2)
        dist.init_process_group("fp8", store=store, rank=rank, world_size=2, timeout=timeout)
        _collectives(device, rank, "default")
        print("ok", file=passed)

        _collectives(device, rank, "peer")
        went_by_peers = _C.process_stats().peer_collectives > 0
        # No rank leaves while the other still reads its memory.
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()
        print("ok" if went_by_peers else "unavailable", file=passed)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), timedelta(seconds=float(sys.argv[4])))
