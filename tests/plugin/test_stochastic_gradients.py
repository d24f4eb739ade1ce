"""Where the draws of FSDP's and DDP's gradients come from. Every rank has the same batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel.ddp import _localize_dtensor
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from clients import local
from fsdp_models import grid, line
from graphs import DDP_WARM_UP, captured, on_a_side_stream
from samples import assert_same, noise

STOCHASTIC = fp8comm.Recipe(stochastic=True)
EACH_KIND = pytest.mark.parametrize("kind", ["fsdp", "replicate", "ddp"])


def build(kind, mesh, tensor_parallel=None):
    """One weight, which is replicated over the mesh `tensor_parallel`, if there is one."""
    layer = nn.Linear(256, 64, bias=False, device=mesh.device_type)
    nn.init.zeros_(layer.weight)
    if tensor_parallel is not None and kind == "ddp":
        _localize_dtensor(distribute_module(layer, tensor_parallel))
    elif tensor_parallel is not None:
        distribute_module(
            layer,
            tensor_parallel,
            input_fn=lambda _, xs, m: DTensor.from_local(xs[0], m, [Replicate()]),
            output_fn=lambda _, y, m: y.to_local(),
        )
    if kind != "ddp":
        model = (fully_shard if kind == "fsdp" else replicate)(layer, mesh=mesh)
        fp8comm.fsdp.enable(model, weights=None, grads=STOCHASTIC)
    else:
        model = DistributedDataParallel(layer, process_group=mesh.get_group())
        fp8comm.ddp.enable(model, grads=STOCHASTIC)
    return model


def gradient(model, device):
    model.zero_grad()
    x, y = (noise(4, width, dtype=torch.float32).to(device) for width in (256, 64))
    model(x).backward(y)
    (grad,) = (parameter.grad for parameter in model.parameters())
    return (grad.to_local() if isinstance(grad, DTensor) else grad).cpu().clone()


@pytest.mark.ranks(4)
@EACH_KIND
def test_a_resumed_run_has_the_same_draws(group, device, kind):
    torch.manual_seed(group.rank())
    model = build(kind, line(group, device))
    before = gradient(model, device)
    saved = torch.get_rng_state()
    expected = [gradient(model, device) for _ in range(2)]

    resumed = build(kind, line(group, device))
    torch.set_rng_state(saved)
    for actual, wanted in zip([gradient(resumed, device) for _ in range(2)], expected, strict=True):
        assert_same(actual, wanted)
        assert not torch.equal(actual, before)


@pytest.mark.ranks(4)
@EACH_KIND
@pytest.mark.parametrize("has_mesh", [True, False], ids=["dtensor", "by_hand"])
def test_tensor_parallel_ranks_draw_alike_whatever_their_seeds(group, device, kind, has_mesh):
    mesh = grid(device, 2, 2)
    model = build(kind, mesh["outer"], mesh["inner"] if has_mesh else None)
    steps = []
    for seed in (0, 10, 0):
        torch.manual_seed(seed + group.rank())
        steps.append(gradient(model, device))
    copies = [None, None]
    dist.all_gather_object(copies, torch.stack(steps), mesh.get_group("inner"))
    assert_same(*copies)
    assert not torch.equal(steps[0], steps[1])
    assert torch.equal(steps[0], steps[2]) == has_mesh


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
@pytest.mark.parametrize("has_mesh", [True, False], ids=["dtensor", "by_hand"])
def test_replays_draw_anew_and_alike_among_tensor_parallel_ranks(group, gpu, kind, has_mesh):
    mesh, steps = grid(gpu, 2, 2), []
    x, y = (noise(4, width, dtype=torch.float32).to(gpu) for width in (256, 64))
    torch.manual_seed(group.rank())

    def backward():
        model.zero_grad()
        model(x).backward(y)
        return next(model.parameters()).grad

    with on_a_side_stream():
        model = build(kind, mesh["outer"], mesh["inner"] if has_mesh else None)
        with captured(backward, DDP_WARM_UP if kind == "ddp" else 1) as (graph, grad):
            for _ in range(2):
                graph.replay()
                steps.append(local(grad).cpu())
        steps.append(gradient(model, gpu))
    copies = [None, None]
    dist.all_gather_object(copies, torch.stack(steps), mesh.get_group("inner"))
    assert_same(*copies)
    for step in steps[1:]:
        assert 0 < (step - steps[0]).norm() < 0.15 * step.norm()


@pytest.mark.ranks(4)
def test_hsdp_replicas_draw_apart_with_one_seed(group, device):
    """Beside 448, a 17 travels as 16 or 18. The replicas' opposite signs cancel if they agree."""
    mesh = grid(device, 2, 2)
    model = build("fsdp", mesh)
    torch.manual_seed(0)
    # A shard's owner adds nothing, so that the all-reduce has nothing left to round.
    others = torch.arange(64, device=device) // 32 != mesh.get_local_rank("inner")
    sign = 1 - 2 * mesh.get_local_rank("outer")
    model(torch.tensor([448.0, 17.0], device=device).repeat(128)).backward(others * 1.0 * sign)
    assert model.weight.grad.to_local().unique().tolist() == [-0.5, 0, 0.5]
