"""Puts the ranks of a machine on its GPUs, and times them there."""

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

# These change the speed of sends, so benchmarks report them. Users do not set them, and nor do we.
NCCL_TUNING = ("NCCL_NCHANNELS_PER_NET_PEER", "NCCL_P2P_NET_CHUNKSIZE")
# NCCL refuses two ranks of one host on a GPU. As hosts of their own, they talk over loopback.
_SHARED_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def take_gpu(local_rank: int, local_ranks: int, gpus: int | None = None) -> torch.device:
    """Makes this rank's GPU current, among the first `gpus`. Call it before NCCL starts."""
    gpus = gpus or torch.cuda.device_count()
    if local_ranks > gpus:
        os.environ.update(_SHARED_GPU, NCCL_HOSTID=f"fp8comm-rank-{local_rank}")
    device = torch.device("cuda", local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def why_the_cpu(wanted: str | None) -> str | None:
    """None if the ranks are to use GPUs."""
    if wanted:
        return "As asked" if wanted == "cpu" else None
    if not torch.cuda.is_available():
        return "No GPU was found"
    # Some benchmarks name their device, and must not load fp8comm.
    from fp8comm._built import CUDA_VERSION

    return None if CUDA_VERSION else "fp8comm was built without CUDA"


def choose_device(wanted: str | None, one_gpu: bool = False) -> tuple[torch.device, str]:
    """The device of a rank under torchrun, and what timings on it mean."""
    if reason := why_the_cpu(wanted):
        return torch.device("cpu"), f"{reason}: these timings are the CPU's, over Gloo."
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    count = 1 if one_gpu else torch.cuda.device_count()
    device = take_gpu(int(os.environ["LOCAL_RANK"]), local_ranks, count)
    gpus = f"{count} x {torch.cuda.get_device_name()}"
    if local_ranks > count:
        if local_ranks != int(os.environ["WORLD_SIZE"]):
            sys.exit(f"{local_ranks} ranks can share {gpus} only on one node")
        return device, (
            f"Wire-bound: {local_ranks} NCCL ranks share {gpus} and talk over loopback, "
            "like a slow network. This says nothing about NVLink."
        )
    return device, f"NCCL, on {gpus} a node."


def backend(device: torch.device) -> str:
    """PyTorch's own, with Gloo for the figures that ranks share on the CPU."""
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def over_ranks(value: float, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total, op)
    return total.item()


def seconds(work: Callable[[], object], device_type: str) -> float:
    """From a common start until the slowest rank's device has finished `work`."""
    finish = torch.get_device_module(device_type).synchronize
    finish()
    # A barrier might run on the GPU, which the ranks may share.
    over_ranks(0)
    start = time.perf_counter()
    work()
    finish()
    return over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX)
