"""Unmodified frameworks on backend "fp8", as they are and inside compress()."""

import contextlib
import importlib.util

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

import fp8comm
from clients import WIDTH, Ddp, Fsdp1, Fsdp2, HuggingFace, TensorParallel
from fsdp_models import TOKENS
from pool import Members, group_of
from samples import assert_all_same, counted

NEEDS_TRANSFORMERS = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)
CLIENTS = [Ddp, Fsdp1, Fsdp2, TensorParallel, pytest.param(HuggingFace, marks=NEEDS_TRANSFORMERS)]


def compressing(group):
    """With no least size, since the models are tiny."""
    return fp8comm.compress(group=group, min_bytes=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("client", CLIENTS)
def test_the_same_bits_as_on_the_backend_that_it_replaces(group, device, client):
    ours = group_of(Members(2, "fp8"))
    stock = group_of(Members(2, "gloo" if device == "cpu" else "nccl"))
    if group.rank() >= 2:
        return
    with counted(ours) as added:
        actual = client(ours, device).train(range(2))
    expected = client(stock, device).train(range(2))
    assert all(tensor.isfinite().all() and tensor.any() for tensor in expected)
    assert_all_same(actual, expected)
    assert added["collectives"] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("client", CLIENTS)
def test_compress_halves_the_bytes_at_the_cost_of_a_rounding(group, device, client):
    job = client(group, device)
    exact = job.gradients()
    with counted(group) as added, compressing(group):
        rounded = job.gradients()
    afterwards = job.gradients()

    if client is TensorParallel:
        # One sum of activations in each block's forward, and one in its backward.
        summed = 2 * len(job.net.blocks) * TOKENS * WIDTH * 2
    else:
        summed = sum(gradient.nbytes for gradient in exact)
    assert added["original_bytes"] >= summed
    assert 0.5 < added["wire_bytes"] / added["original_bytes"] < 0.54
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm()
        for ours, theirs in zip(rounded, exact, strict=True)
    ]
    # A rounding to e4m3 costs 2.7%, and an all-reduce makes two.
    assert 0.01 < max(errors) < 0.06
    assert_all_same(afterwards, exact)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("client", [Ddp, Fsdp2, TensorParallel])
@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
def test_a_distributed_checkpoint_resumes_exactly(group, device, client, compressed, tmp_path):
    def state_of(job):
        model, optimizer = states.get_state_dict(job.model, job.optimizer)
        return {"model": model, "optimizer": optimizer}

    saved, resumed = client(group, device), client(group, device, seed=1)
    saved.train([0])
    with compressing(group) if compressed else contextlib.nullcontext():
        dcp.save(state_of(saved), checkpoint_id=tmp_path, process_group=group)
        state = state_of(resumed)
        dcp.load(state, checkpoint_id=tmp_path, process_group=group)
        states.set_state_dict(
            resumed.model,
            resumed.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
    assert_all_same(resumed.train([1]), saved.train([1]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("client", [Fsdp1, Fsdp2, TensorParallel])
def test_a_full_state_dict_gathered_inside_compress_is_exact(group, device, client):
    job = client(group, device)
    with compressing(group):
        options = states.StateDictOptions(full_state_dict=True)
        gathered = states.get_model_state_dict(job.model, options=options)
    torch.manual_seed(0)
    expected = job.build().bfloat16().state_dict()
    assert gathered.keys() == expected.keys()
    assert_all_same([gathered[name] for name in expected], expected.values())
