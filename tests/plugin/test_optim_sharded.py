"""AdamW on DTensors, and in distributed checkpoints."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fp8comm
from fp8comm.optim import AdamW
from fsdp_models import Bag, initialized, line
from fsdp_reference import local, slice_of
from optim_reference import Twin, assert_same_state, stored
from pool import Members, group_of
from samples import assert_same, noise

# On three ranks, some shards are uneven and some are empty.
SHAPES = [(7, 50), (2, 131), (5,), (0, 4), (1,)]


def sharded(group, device, shapes=SHAPES, **options):
    model = initialized(Bag(*shapes))
    fully_shard(model, mesh=line(group, device), **options)
    return model, AdamW(model.parameters(), lr=0.1)


def train(model, optimizer, steps, device, stepper=None):
    for step in steps:
        optimizer.zero_grad()
        batch = model.batch(100 * step + 10 * dist.get_rank())
        model(*[x if x is None else x.to(device) for x in batch]).backward()
        (stepper or optimizer).step()


@pytest.mark.ranks(3)
def test_fsdp2_shards_equal_the_oracle(group, device):
    model, optimizer = sharded(group, device)
    fp8comm.fsdp.enable(model)
    twin = Twin(optimizer)
    train(model, optimizer, range(3), device, twin)
    twin.check()
    weight, moment = next(model.parameters()), optimizer.state_dict()["state"][0]["exp_avg"]
    assert (moment.device_mesh, moment.placements) == (weight.device_mesh, weight.placements)


@pytest.mark.ranks(2)
def test_cpu_offload(group, device):
    policy = CPUOffloadPolicy(pin_memory=device == "cuda")
    model, optimizer = sharded(group, device, offload_policy=policy)
    twin = Twin(optimizer)
    train(model, optimizer, range(1), device, twin)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(1, 2), device, twin)
    twin.check()
    assert local(optimizer.state_dict()["state"][0]["exp_avg"]).is_cpu


@pytest.mark.ranks(2)
def test_tensor_parallel_placements(group, device):
    mesh = line(group, device)

    def spread(placement, seed):
        whole = noise(6, 77, dtype=torch.float32, seed=seed).to(device)
        return distribute_tensor(whole, mesh, [placement], src_data_rank=None)

    columns, replica = (nn.Parameter(spread(p, 0)) for p in (Shard(1), Replicate()))
    twin = Twin(AdamW([columns, replica], amsgrad=True))
    for step in range(2):
        columns.grad = spread(Shard(1), step + 1)
        part = noise(6, 77, dtype=torch.float32, seed=10 * step + group.rank()).to(device)
        replica.grad = DTensor.from_local(part, mesh, [Partial()])
        version = columns._version
        twin.step()
    twin.check()
    assert columns._version > version


@pytest.mark.ranks(2)
def test_torchaos_wrapped_weights(group, device):
    float8 = pytest.importorskip("torchao.float8")
    model = nn.Sequential(nn.Linear(32, 16, bias=False))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8.convert_to_float8_training(initialized(model), config=config)
    fully_shard(model, mesh=line(group, device))
    weight = model[0].weight
    plain = nn.Parameter(local(weight)._tensor.detach().clone())
    optimizers = [AdamW([weight]), AdamW([plain])]
    for step in range(2):
        model.zero_grad()
        model(noise(16, 32, dtype=torch.float32, seed=step).to(device)).sum().backward()
        plain.grad = local(weight.grad)
        for optimizer in optimizers:
            optimizer.step()
        optimizers[0].load_state_dict(optimizers[0].state_dict())
    assert_same(local(weight)._tensor.detach(), plain.detach())


@pytest.mark.ranks(2)
def test_a_zero_redundancy_optimizer_resumes(group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def advanced(optimizer, steps):
        weights = optimizer.param_groups[0]["params"]
        for step in steps:
            for weight in weights:
                weight.grad = noise(7, 50, dtype=torch.float32, seed=step)
            optimizer.step()
        return torch.stack(weights).detach()

    def around(values):
        weights = [nn.Parameter(x.clone()) for x in values]
        return ZeroRedundancyOptimizer(weights, AdamW, group, lr=0.1)

    first = around(torch.zeros(2, 7, 50))
    second = around(advanced(first, range(2)))
    saved = [None]
    first.consolidate_state_dict()
    if group.rank() == 0:
        saved = [first.state_dict()]
    dist.broadcast_object_list(saved, group=group, group_src=0)
    second.load_state_dict(saved[0])
    results = [advanced(optimizer, range(2, 4)) for optimizer in (second, first)]
    second.consolidate_state_dict()
    assert_same(*results)


@pytest.mark.ranks(4)
def test_fsdp1_gathers_the_state_of_original_parameters(group, gpu):
    """On the CPU it mixes up the moments of any optimizer."""
    where = torch.cuda.current_device()
    model = FullyShardedDataParallel(
        initialized(nn.Linear(64, 8, bias=False)), group, device_id=where, use_orig_params=True
    )
    optimizer = AdamW(model.parameters(), betas=(0.5, 0.999))
    model(torch.ones(1, 64, device=gpu)).sum().backward()
    optimizer.step()
    state = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
    assert_same(state["weight"]["exp_avg"].cpu(), torch.full((8, 64), 0.5))


def save(model, optimizer, path, group, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path, process_group=group)


def without_format(state):
    for group in state["param_groups"]:
        del group["fp8comm_format"]
    return state


def load(model, optimizer, path, group, options=None, from_torch=False):
    weights, state = get_state_dict(model, optimizer, options=options)
    both = {"model": weights, "optimizer": without_format(state) if from_torch else state}
    dcp.load(both, checkpoint_id=path, process_group=group)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=both["model"],
        optim_state_dict=both["optimizer"],
        options=options,
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flat"])
def test_a_resume_on_as_many_ranks_is_identical(group, device, tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    first, second = sharded(group, device), sharded(group, device)
    train(*first, range(2), device)
    save(*first, tmp_path, group, options)
    load(*second, tmp_path, group, options)
    for run in (first, second):
        train(*run, range(2, 3), device)
    assert_same_state(second[1].state_dict(), first[1].state_dict())
    for ours, theirs in zip(second[0].parameters(), first[0].parameters(), strict=True):
        assert_same(local(ours), local(theirs))


@pytest.mark.ranks(3)
def test_a_load_into_the_state_dict_restores_all_of_it(group, device, tmp_path):
    first, second = sharded(group, device), sharded(group, device)
    train(*first, range(3), device)
    train(*second, [7], device)
    dcp.save(first[1].state_dict(), checkpoint_id=tmp_path, process_group=group)
    dcp.load(second[1].state_dict(), checkpoint_id=tmp_path, process_group=group)
    for run in (first, second):
        train(*run, [3], device)
    assert_same_state(second[1].state_dict(), first[1].state_dict())


@pytest.mark.ranks(2)
def test_a_write_to_an_older_state_dict_is_refused(group):
    model, optimizer = sharded(group, "cpu")
    train(model, optimizer, [0], "cpu")
    older = optimizer.state_dict()
    train(model, optimizer, [1], "cpu")
    older["state"][0]["exp_avg_sq"].zero_()
    with pytest.raises(RuntimeError, match="pass that state dict to load_state_dict"):
        optimizer.step()


@pytest.mark.ranks(3)
def test_sharded_moments_are_read_written_and_offloaded(group, device):
    (model, optimizer), (other_model, other) = (sharded(group, device) for _ in range(2))
    train(model, optimizer, range(2), device)
    train(other_model, other, range(2), device)
    saved = copy.deepcopy(other.state_dict())
    for state, expected in zip(optimizer.state.values(), other.state.values(), strict=True):
        assert_same(state["exp_avg"].full_tensor(), expected["exp_avg"].clone().full_tensor())
    states = list(optimizer.state.values())
    states[0]["exp_avg"].mul_(-2)
    states[0]["exp_avg_sq"].mul_(16)
    states[1] |= {key: x.to("cpu", copy=True).to(device) for key, x in states[1].items()}
    saved["state"][0]["exp_avg"] *= -2
    saved["state"][0]["exp_avg_sq"] *= 16
    other.load_state_dict(saved)
    train(model, optimizer, [2], device)
    train(other_model, other, [2], device)
    assert_same_state(optimizer.state_dict(), other.state_dict())


@pytest.mark.ranks(2)
def test_a_dry_run_on_fake_shards(group, device):
    mesh = line(group, device)
    with FakeTensorMode():
        shard = torch.empty(3, 256, device=device)
        weight = nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)]))
        weight.grad = torch.ones_like(weight)
        optimizer = AdamW([weight])
        optimizer.step()
        held = local(optimizer.state[weight]["exp_avg"]).nbytes
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        optimizer.step()
    moment = saved["state"][0]["exp_avg"]
    assert (moment.shape, moment.placements, held) == ((6, 256), (Shard(0),), 3 * 256 + 6 * 4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW], ids=["ours", "torch"])
def test_a_resume_on_fewer_ranks_costs_one_rounding(group, device, tmp_path, kind):
    fewer, shapes = group_of(Members(3, "fp8")), SHAPES[:3]
    model, _ = sharded(group, device, shapes)
    optimizer = kind(model.parameters(), lr=0.1)
    train(model, optimizer, range(2), device)
    save(model, optimizer, tmp_path, group)
    wholes = [
        {key: state[key].full_tensor().cpu() for key in ("exp_avg", "exp_avg_sq")}
        for state in optimizer.state_dict()["state"].values()
    ]
    if group.rank() == 3:
        return
    model, optimizer = sharded(fewer, device, shapes)
    load(model, optimizer, tmp_path, fewer, from_torch=kind is not AdamW)
    for state, whole in zip(optimizer.state_dict()["state"].values(), wholes, strict=True):
        moment, square = (slice_of(x, 0, fewer) for x in whole.values())
        assert_same(local(state["exp_avg"]), stored(moment.bfloat16(), square, moment.dim() < 2))
        assert_same(local(state["exp_avg_sq"]), square)
        assert state["step"] == 2


@pytest.mark.ranks(4)
def test_a_full_state_dict(group, device):
    options = StateDictOptions(full_state_dict=True)
    first, second = (sharded(group, device) for _ in range(2))
    train(*first, range(1), device)
    set_optimizer_state_dict(
        *second, get_optimizer_state_dict(*first, options=options), options=options
    )
    assert_same_state(second[1].state_dict(), first[1].state_dict())

    torchs = torch.optim.AdamW(second[0].parameters())
    whole = without_format(get_optimizer_state_dict(*first, options=options))
    set_optimizer_state_dict(second[0], torchs, whole, options=options)
    saved = first[1].state_dict()
    moments = [local(state["state"][0]["exp_avg"]) for state in (torchs.state_dict(), saved)]
    assert_same(moments[0], moments[1].float())

    saved["state"][0] = {**saved["state"][0], "exp_avg": torch.zeros(SHAPES[0])}
    with pytest.raises(ValueError, match=r"a plain tensor.* is a DTensor.*checkpoint reshards"):
        second[1].load_state_dict(saved)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("flatten", [False, True], ids=["nested", "flat"])
def test_the_format_travels_in_a_distributed_checkpoint(group, tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = sharded(group, "cpu")
    optimizer.param_groups[0]["fp8comm_format"] = 2
    save(model, optimizer, tmp_path, group, options)
    with pytest.raises(ValueError, match="has format 2"):
        load(*sharded(group, "cpu"), tmp_path, group, options)
