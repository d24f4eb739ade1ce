"""Features of a training loop, against the reference."""

import dataclasses
import functools
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from fsdp_models import Bag, Block, Net, line
from fsdp_pair import BF16, FP16, FP32, FP32_REDUCE, Pair
from fsdp_reference import from_every_rank, local
from samples import SCALINGS, counted

POLICIES = {
    "fp16": FP16,
    "fp32 reduce": FP32_REDUCE,
    "fp16 with fp32 reduce": MixedPrecisionPolicy(torch.float16, torch.float32),
    "bf16 reduce alone": MixedPrecisionPolicy(reduce_dtype=torch.bfloat16),
    "implied reduce": MixedPrecisionPolicy(torch.bfloat16),
    "none": FP32,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "policy", [BF16, FP16, FP32_REDUCE, FP32], ids=["bf16", "fp16", "mixed", "none"]
)
def test_the_reference_without_fp8_is_stock_fsdp2(group, device, policy):
    assert Pair(Net(1), line(group, device), policy).train().check() == {}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_every_scaling(group, device, scaling):
    """A step has three gathers in forward, two in backward, and three reductions."""
    sent = Pair(Net(), line(group, device)).enable(scaling, scaling).train().check()
    magnitudes = 5 if scaling in ("tensor", "tile") else 0
    assert sent == {"collectives": 2 * (8 + magnitudes), "vector": 2 * 18}


@pytest.mark.ranks(1, 3, 4)
def test_every_world_size(group, device):
    Pair(Net(1), line(group, device)).enable("tile", "block").train(3).check()


@pytest.mark.ranks(2, backends=["gloo"])
def test_plain_gloo(group, device):
    Pair(Net(), line(group, device)).enable("tile").train().check()


@pytest.mark.ranks(2, backends=["nccl"])
def test_plain_nccl(group, gpu):
    Pair(Net(), line(group, gpu)).enable("tile").train().check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("policy", POLICIES)
def test_mixed_precision(group, device, policy):
    Pair(Net(1), line(group, device), POLICIES[policy]).enable().train().check()


@pytest.mark.ranks(4)
def test_fp16_is_divided_before_and_after_the_sum(group, device):
    Pair(Net(1), line(group, device), FP16).enable().train().check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("policy", ["none", "fp32 reduce"])
def test_master_weights_in_bf16(group, device, policy):
    Pair(Net(1).bfloat16(), line(group, device), POLICIES[policy]).enable().train().check()


@pytest.mark.ranks(2)
def test_a_cast_of_the_model_after_enable(group, device):
    pair = Pair(Net(1).bfloat16(), line(group, device), FP32, wrap=nn.Module.float).enable()
    pair.model.bfloat16()
    pair.make_optimizers()
    pair.train().check()


@pytest.mark.skipif(
    not hasattr(FP32, "param_dtype_override_fn"), reason="this PyTorch has one dtype for a unit"
)
@pytest.mark.ranks(2)
def test_unsharded_dtypes_that_differ_within_a_unit(group, device):
    def override(parameter):
        return torch.float32 if parameter.shape[-1] == 40 else None

    policy = dataclasses.replace(FP32_REDUCE, param_dtype_override_fn=override)
    Pair(Bag((5, 160), (5, 40), (40,), (9,)), line(group, device), policy).enable().train().check()


@pytest.mark.ranks(2)
def test_a_unit_of_several_modules(group, device):
    def two_blocks(hidden, inner):
        return nn.Sequential(Block(hidden, inner), Block(hidden, inner))

    pair = Pair(Net(1, block=two_blocks), line(group, device), as_lists=True)
    pair.enable("tile", exempt=("blocks.0.1.up.weight",)).train().check()


@pytest.mark.ranks(2)
def test_each_direction_alone_and_neither(group, device):
    pair = Pair(Net(), line(group, device))
    for weights, grads in [("row", None), (None, "mx"), (None, None), ("tensor", "tile")]:
        pair.enable(weights, grads).train(1)
    pair.check()


@pytest.mark.ranks(2)
def test_enabling_after_a_stock_step(group, device):
    Pair(Net(), line(group, device)).train(1).enable("tile").train().check()


@pytest.mark.ranks(2)
def test_exempt_names(group, device):
    """The pattern takes precedence over the shape, so the bias counts as exempt."""
    pair = Pair(Net(), line(group, device)).enable("tensor", exempt=("head.*", "blocks.1.up.*"))
    assert pair.train(1).check() == {"collectives": 13, "exempt": 2 + 2 * 3, "vector": 5 * 3}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{}, {"scatter": False}],
    ids=["synced each time", "synced last"],
)
@pytest.mark.parametrize("policy", [BF16, FP32_REDUCE], ids=["bf16", "fp32 reduce"])
def test_gradient_accumulation(group, device, options, policy):
    pair = Pair(Net(1), line(group, device), policy).enable("tile")
    for _ in range(2):
        pair.forward()
        pair.backward(**options)
    pair.train().check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("scaling", ["block", "tensor"])
def test_cpu_offload(group, device, scaling):
    offload = CPUOffloadPolicy(pin_memory=device == "cuda")
    pair = Pair(Net(1), line(group, device), offload_policy=offload).enable(scaling)
    pair.train().check()
    assert {local(shard).device.type for shard in pair.model.parameters()} == {"cpu"}


class LoraBlock(Block):
    RANK = 8

    def __init__(self, hidden, inner):
        super().__init__(hidden, inner)
        self.bfloat16().requires_grad_(False)
        self.a = nn.Linear(hidden, self.RANK, bias=False)
        self.b = nn.Linear(self.RANK, hidden, bias=False)

    def forward(self, x):
        return super().forward(x + self.b(self.a(x)))


@pytest.mark.ranks(2)
def test_lora_sends_no_gradient_of_the_frozen_base(group, device):
    model = Net(block=LoraBlock)
    model.head.requires_grad_(False)
    pair = Pair(model, line(group, device), FP32_REDUCE, reshard_after_forward=False).enable()
    pair.train(1).forward()
    with counted(group) as added:
        pair.backward()
    pair.step()
    pair.check()
    hidden, words = model.embedding.embedding_dim, model.embedding.num_embeddings
    adapters, embedding = 2 * hidden * LoraBlock.RANK, math.ceil(words / 2) * 2 * hidden
    assert added["collectives"] == 3
    assert added["original_bytes"] == 4 * (2 * adapters + embedding) // 2


@pytest.mark.ranks(2)
def test_a_frozen_unit_is_gathered_and_never_reduced(group, device):
    model = Net()
    model.blocks[1].requires_grad_(False)
    assert Pair(model, line(group, device)).enable().train(1).check()["collectives"] == 7


@pytest.mark.ranks(2)
def test_freezing_and_thawing_between_steps(group, device):
    model, name = Net(), "blocks.0.up.weight"
    model.get_parameter(name).requires_grad_(False)
    pair = Pair(model, line(group, device)).enable()
    for trainable in (False, True, False):
        pair.model.get_parameter(name).requires_grad_(trainable)
        pair.twin.requires_grad_(name, trainable)
        pair.train(1)
    pair.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", CheckpointImpl, ids=lambda kind: kind.name)
def test_activation_checkpointing_within_units(group, device, kind):
    def wrap(model):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = checkpoint_wrapper(block, kind)

    pair = Pair(Net(), line(group, device), wrap=wrap)
    pair.enable("tensor", exempt=("blocks.0.down.weight",)).train().check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_around_units(group, device, reentrant):
    pair = Pair(Net(), line(group, device)).enable("tile")
    for batch in (pair.batch(), pair.batch()):
        pair.twin.forward(batch)
        pair.run.forward(batch, call=functools.partial(checkpoint, use_reentrant=reentrant))
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("in_place", "budget"),
    [(False, 1), (True, 1), (True, 0)],
    ids=["wrapped", "in place", "saving no activation"],
)
def test_compiled_blocks(group, device, in_place, budget):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def wrap(model):
        for index, block in enumerate(model.blocks):
            if in_place:
                block.compile(backend=backend)
            else:
                model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)

    torch.compiler.reset()
    pair = Pair(Net(), line(group, device), wrap=wrap, watch=False)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        pair.enable("tile", exempt=("blocks.0.down.weight",)).train(3).check()
    assert len(graphs) == 1, "the blocks must share a graph, without breaks or recompiling"


@pytest.mark.ranks(3)
def test_gradient_clipping(group, device):
    pair = Pair(Net(1), line(group, device)).enable()
    pair.forward()
    pair.backward()
    norm = torch.nn.utils.clip_grad_norm_(pair.model.parameters(), 0.125).full_tensor()
    gradients = {name: shard.grad for name, shard in pair.twin.shards.items()}
    everyones = from_every_rank(gradients, group).values()
    expected = math.sqrt(sum(g.double().square().sum() for parts in everyones for g in parts))
    # The order of the norm's sum is PyTorch's affair.
    torch.nn.utils.clip_grads_with_norm_(pair.twin.parameters(), 0.125, norm)
    pair.step()
    pair.train(1).check()
    assert norm.item() == pytest.approx(expected, rel=1e-5)
    assert expected > 0.125
