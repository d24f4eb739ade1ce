"""Ordinary FSDP2 training: fp32 shards, with bf16 compute, gathers and reductions."""

import math
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

SCALINGS = ("tensor", "row", "block", "tile", "mx")
# A class with the arguments of torch.optim.AdamW.
AdamW = Callable[..., torch.optim.Optimizer]


def world_mesh(device_type: str) -> DeviceMesh:
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def shard(model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Makes a unit of each block, and one of the rest."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for unit in (*blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)


class Trainer:
    """AdamW on a sharded language model. The rate warms up, and then falls along a cosine."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        rate: float,
        steps: int,
        adamw: AdamW = torch.optim.AdamW,
    ) -> None:
        def share(step: int) -> float:
            warm_up = min(1, (step + 1) / (0.1 * steps))
            return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))

        self.model, self.group = model, mesh.get_group()
        self.optimizer = adamw(model.parameters(), rate, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, share)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        logits = self.model(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    def step(self, batch: torch.Tensor) -> torch.Tensor:
        """Returns this rank's loss without waiting for it."""
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()

    def over_ranks(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """The mean of each loss, on the CPU."""
        totals = torch.stack(losses).cpu()
        dist.all_reduce(totals, group=self.group)
        return totals / self.group.size()

    @torch.no_grad()
    def evaluate(self, batches: torch.Tensor) -> float:
        """The mean loss over every rank's batches, in nats a token."""
        self.model.eval()
        losses = [self.loss(batch) for batch in batches]
        self.model.train()
        # The root stays unsharded for a backward, and none follows.
        assert isinstance(self.model, FSDPModule)
        self.model.reshard()
        return float(self.over_ranks(losses).mean())
