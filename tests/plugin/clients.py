"""Frameworks that know nothing of fp8comm, each around a tiny model in bf16."""

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fsdp_models import Net

WIDTH = 256


class Client:
    """`model` is what the framework made of `net`. All ranks start from the same weights."""

    splits_batches = True

    def __init__(self, group, device, seed=0):
        self.group = group
        self.device = torch.empty(0, device=device).device
        torch.manual_seed(seed)
        self.net = self.build().to(self.device, torch.bfloat16)
        self.model = self.distribute(self.net)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(), lr=0.01, momentum=0.9, foreach=False
        )

    def build(self):
        return Net(hidden=WIDTH, inner=WIDTH)

    def mesh(self):
        # DTensor's caches would otherwise confuse meshes that differ only in their backend.
        names = (f"group {self.group.group_name}",)
        return DeviceMesh.from_group(self.group, self.device.type, mesh_dim_names=names)

    def loss(self, seed):
        return self.model(*(tensor.to(self.device) for tensor in self.net.batch(seed)))

    def gradients(self, step=0):
        """This rank's part of each."""
        self.optimizer.zero_grad()
        self.loss(2 * step + self.group.rank() * self.splits_batches).backward()
        return [local(parameter.grad) for parameter in self.model.parameters()]

    def train(self, steps):
        """This rank's part of each gradient, and of each weight after them."""
        seen = []
        for step in steps:
            seen += self.gradients(step)
            self.optimizer.step()
        return seen + [local(parameter) for parameter in self.model.parameters()]


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Ddp(Client):
    def distribute(self, net):
        return DistributedDataParallel(net, process_group=self.group)


class Fsdp1(Client):
    def distribute(self, net):
        return FullyShardedDataParallel(net, self.group, device_id=self.device)


class Fsdp2(Client):
    def units(self, net):
        return net.blocks

    def distribute(self, net):
        mesh = self.mesh()
        for unit in (*self.units(net), net):
            fully_shard(unit, mesh=mesh)
        return net


class TensorParallel(Client):
    splits_batches = False

    def distribute(self, net):
        plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
        return parallelize_module(net, self.mesh(), plan)


class HuggingFace(Fsdp2):
    def build(self):
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=64,
            hidden_size=128,
            intermediate_size=WIDTH,
            num_hidden_layers=2,
            num_attention_heads=2,
            use_cache=False,
            # The backward of the fused kernels does not give the same bits on every run.
            attn_implementation="eager",
        )
        return transformers.LlamaForCausalLM(config)

    def units(self, net):
        return net.model.layers

    def loss(self, seed):
        tokens = torch.randperm(64, generator=torch.Generator().manual_seed(seed))[None, :16]
        tokens = tokens.to(self.device)
        return self.model(input_ids=tokens, labels=tokens).loss
