"""The main job on two ranks of the CPU: a gather, and some steps of FSDP. It takes RANK STORE."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main(rank, store):
    assert "fp8comm" not in sys.modules, "the entry point must find the backend"
    dist.init_process_group(
        "fp8", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank
    )
    import fp8comm

    assert fp8comm.__file__.startswith(sys.prefix), fp8comm.__file__
    torch.manual_seed(0)
    whole = torch.randn(64, 256, dtype=torch.bfloat16)
    gathered = fp8comm.all_gather(whole.chunk(2)[rank])
    assert torch.equal(gathered, fp8comm.quantize(whole).dequantize())

    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    fp8comm.fsdp.enable(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batch = whole.chunk(2)[rank].float()
    losses = []
    for _ in range(5):
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    stats = fp8comm.stats()
    dist.destroy_process_group()
    assert losses[-1] < 0.9 * losses[0], losses
    assert stats["collectives"] > 10, stats
    assert stats["wire_bytes"] < 0.3 * stats["original_bytes"], stats


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
