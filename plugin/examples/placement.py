"""Puts the ranks of a machine on its GPUs."""

import os

import torch

# NCCL refuses two ranks of one host on a GPU. As hosts of their own, they talk over loopback.
_SHARED_GPU = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NCHANNELS_PER_NET_PEER": "4",
    "NCCL_P2P_NET_CHUNKSIZE": "524288",
}


def shares_gpus(local_ranks: int) -> bool:
    return local_ranks > torch.cuda.device_count()


def take_gpu(local_rank: int, local_ranks: int) -> torch.device:
    """Makes this rank's GPU current. Call it before NCCL starts."""
    if shares_gpus(local_ranks):
        os.environ.update(_SHARED_GPU, NCCL_HOSTID=f"fp8comm-rank-{local_rank}")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
