"""The loss benchmark's simulated ranks, against real ones."""

import copy

import pytest
import torch
import torch.distributed as dist

import fp8comm
import loss
import training
from byte_model import ByteModel
from fsdp_models import line
from simulated_ranks import Ranks, Wire


def on_real_ranks(model, batches, recipes, keep_fp8, group):
    """The mean loss, and each whole gradient."""
    training.shard(model, model.blocks, line(group, "cpu"))
    if recipes:
        fp8comm.fsdp.enable(model, weights=recipes[0], grads=recipes[1], keep_fp8=keep_fp8)
    own = model(batches[group.rank()])
    own.backward()
    losses = [torch.empty(1) for _ in batches]
    dist.all_gather(losses, own.detach().view(1), group=group)
    return torch.cat(losses).mean(), [p.grad.full_tensor() for p in model.parameters()]


@pytest.mark.ranks(4)
def test_they_have_the_bits_of_real_ranks(group):
    alone, _ = dist.new_subgroups(1, backend="gloo")
    torch.manual_seed(0)
    model = ByteModel(loss.TINY.shape)
    batches = torch.randint(256, (4, 2, loss.TINY.shape.length + 1), dtype=torch.uint8)
    outcomes = []
    for variant, recipes in loss.VARIANTS.items():
        keep_fp8 = variant == loss.KEEP_FP8
        real = on_real_ranks(copy.deepcopy(model), batches, recipes, keep_fp8, group)
        mean = Ranks(model, recipes and Wire(model, *recipes, alone, keep_fp8)).backward(batches)
        outcomes.append((recipes, real, (mean, [p.grad for p in model.parameters()])))
        model.zero_grad()
    dist.destroy_process_group(alone)

    assert len({float(real[0]) for _, real, _ in outcomes}) == len(outcomes)
    for recipes, real, simulated in outcomes:
        assert simulated[0] == real[0]
        for ours, theirs in zip(simulated[1], real[1], strict=True):
            # PyTorch's own reduction rounds every partial sum to bf16.
            assert (ours - theirs).norm() <= (0 if recipes else 0.005) * theirs.norm(), recipes
