"""Initialization and checkpoints, which hold plain and exact tensors."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fp8comm
from fsdp_models import Net, line
from fsdp_pair import BF16, Pair
from fsdp_reference import local, slice_of
from pool import Members, group_of
from samples import assert_same, counted


def loss_and_gradients(model, device):
    loss = model(*[x.to(device) for x in model.batch(dist.get_rank())])
    loss.backward()
    return [loss.detach(), *(local(shard.grad) for shard in model.parameters())]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_a_model_built_on_the_meta_device(group, device, assign):
    mesh = line(group, device)
    pair = Pair(Net(1), mesh).enable("tensor")
    pair.forward(pair.model.batch(dist.get_rank()))
    pair.backward()

    with torch.device("meta"):
        model = Net(1)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=BF16)
    fp8comm.fsdp.enable(model, weights="tensor", include=["*"])
    if not assign:
        model.to_empty(device=device)
        for shard in model.parameters():
            local(shard).fill_(math.nan)
    state = {name: x.clone() for name, x in pair.model.state_dict().items()}
    model.load_state_dict(state, assign=assign)

    expected = [pair.twin.notes["loss 1"], *(shard.grad for shard in pair.twin.parameters())]
    for actual, wanted in zip(loss_and_gradients(model, device), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.ranks(2)
def test_a_state_dict_is_plain_and_exact_while_a_unit_is_unsharded(group, device):
    pair = Pair(Net(tied=True), line(group, device), reshard_after_forward=False).enable()
    pair.train(1).forward()
    with counted(None) as added:
        state = pair.model.state_dict()
        wholes = {name: x.full_tensor() for name, x in state.items()}
    expected = pair.twin.wholes()
    assert added["collectives"] == 0
    assert list(state) == list(Net(tied=True).state_dict())
    assert {(type(x), type(local(x))) for x in state.values()} == {(DTensor, torch.Tensor)}
    for name, whole in expected.items():
        assert_same(wholes[name], whole)


@pytest.mark.ranks(4)
def test_save_on_two_ranks_and_load_on_three_and_without_fsdp(group, device, tmp_path):
    two, three = (group_of(Members(size, "fp8")) for size in (2, 3))
    saved = [None]
    if group.rank() < 2:
        pair = Pair(Net(1), line(two, device)).enable("tile").train(1)
        dcp.save(pair.model.state_dict(), checkpoint_id=tmp_path, process_group=two)
        saved = [pair.twin.wholes()]
    dist.broadcast_object_list(saved, 0, group)
    masters = saved[0]

    if group.rank() < 3:
        pair = Pair(Net(1), line(three, device)).enable("tile").train(1)
        state = pair.model.state_dict()
        dcp.load(state, checkpoint_id=tmp_path, process_group=three)
        pair.model.load_state_dict(state)
        loaded = {name: local(shard).clone() for name, shard in pair.run.shards.items()}
        expected = {name: slice_of(whole, 0, three) for name, whole in masters.items()}
        for name, shard in pair.twin.shards.items():
            shard.copy_(expected[name])
        pair.train(1).check()
    else:
        loaded, expected = Net(1).state_dict(), masters
        dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
        # Loading imports whatever module a pickle names.
        assert not [file for file in tmp_path.iterdir() if b"fp8comm" in file.read_bytes()]
        metadata = dcp.FileSystemReader(tmp_path).read_metadata()
        assert set(metadata.state_dict_metadata) == set(loaded)
    for name, shard in loaded.items():
        assert_same(shard, expected[name])
