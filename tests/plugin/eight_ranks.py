"""A program for torchrun: nodes so large that NCCL's link within them has three subgroups."""

import torch
import torch.distributed as dist

import placement
from fp8comm import _C
from samples import afresh
from test_links import check_gather_and_sums

device, _ = placement.choose_device(None)
dist.init_process_group(placement.backend(device))
group, links = dist.group.WORLD, []
for ranks_per_node in (8, 6):
    with afresh(group, FP8COMM_RANKS_PER_NODE=str(ranks_per_node), FP8COMM_CHUNK_BYTES="96K"):
        check_gather_and_sums(group, device, ranks_per_node)
    links.append([link.size() for link in _C.nccl_links_of(group._get_backend(device))])
torch.get_device_module(device).synchronize()
dist.destroy_process_group()
assert links[0] == [4, 4, 4], links
