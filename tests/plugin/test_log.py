"""The log of fsdp.enable and ddp.enable, against the bytes that reach c10d."""

import io
import logging
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm.fsdp import enable
from fsdp_models import Net, grid, initialized, line
from fsdp_pair import BF16, FP32_REDUCE
from logs import Wire, figures, logged, promised_bytes, section, unquantized
from samples import E5M2, counted, fallbacks


def sharded(mesh, policy=BF16, **options):
    model = initialized(Net(depth=2, hidden=128, inner=256))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
    return model


def sent_by(step, group):
    """By the average rank, in the second of two steps, since the first also connects."""
    step()
    with Wire() as wire:
        step()
    total = torch.tensor(wire.sent)
    dist.all_reduce(total, group=group)
    return total.item() / group.size()


def log_of(model, function=enable, **arguments):
    """Rank 0's, on every rank."""
    with logged() as messages, mock.patch.object(dist, "get_rank", return_value=0):
        function(model, **arguments)
    [message] = messages
    return message


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("replicas", "options", "arguments"),
    [
        (1, {}, {}),
        (1, {"reshard_after_forward": True}, {"weights": "tensor", "grads": "mx"}),
        (1, {"reshard_after_forward": False, "policy": FP32_REDUCE}, {"weights": None}),
        (1, {"reshard_after_forward": 2}, {"weights": "tile", "grads": None}),
        (2, {}, {"exempt": ["*.down.*"]}),
        (2, {}, {"weights": None, "grads": "tile"}),
        (2, {}, {"grads": None}),
        (4, {}, {}),
    ],
    ids=["bare", "tensor", "grads alone", "regather", "hsdp", "hsdp tile", "hsdp weights", "4 x 1"],
)
def test_the_logged_bytes_are_those_of_a_step(group, replicas, options, arguments):
    mesh = grid("cpu", replicas, 4 // replicas) if replicas > 1 else line(group, "cpu")
    model = sharded(mesh, **options)

    def step():
        model(*model.batch(0)).backward()

    # The log of a model that has not run must foresee which unit is the root.
    message = log_of(model, **arguments)
    ours = sent_by(step, group)
    with fp8comm.exact(model):
        stock = sent_by(step, group)
    assert promised_bytes(message) == [ours, stock]
    assert f", {1 - ours / stock:.1%} saved\n" in message


@pytest.mark.ranks(2)
def test_the_counters_include_a_unit_that_is_left_to_pytorch(group):
    """The root holds only the embedding and the head."""
    model = sharded(line(group, "cpu"))
    message = log_of(model, exempt=["head.*", "embedding.*"])
    with counted(group) as added:
        model(*model.batch(0)).backward()
    assert [added["wire_bytes"], added["original_bytes"]] == promised_bytes(message)


@pytest.mark.ranks(4)
def test_shards_of_two_columns_cost_more_in_fp8(group):
    model = initialized(nn.Linear(8, 4096, bias=False))
    fully_shard(
        model, mesh=line(group, "cpu"), mp_policy=BF16, shard_placement_fn=lambda _: Shard(1)
    )

    def step():
        model(torch.ones(1, 8)).sum().backward()

    stock = sent_by(step, group)
    by_default = log_of(model)
    with fallbacks(group) as counted:
        assert sent_by(step, group) == stock
    named = log_of(model, weights="block", grads="block")
    assert promised_bytes(named) == [sent_by(step, group), stock]
    assert promised_bytes(named)[0] > stock
    assert "saved" not in named
    assert counted == {"no_gain": 4}
    assert promised_bytes(by_default) is None
    assert unquantized(by_default) == {
        "weights": {"no_gain": (1, ["weight"])},
        "grads": {"no_gain": (1, ["weight"])},
    }


@pytest.mark.ranks(4)
def test_replicas_of_one_rank_each_round_only_their_gradients(group):
    ours, stock = (sharded(grid("cpu", 4, 1)) for _ in range(2))
    message = log_of(ours)
    losses = [model(*model.batch(0)) for model in (ours, stock)]
    sent = [sent_by(lambda m=model: m(*m.batch(0)).backward(), group) for model in (ours, stock)]
    assert torch.equal(*losses)
    assert sent[1] > 1.85 * sent[0]
    assert figures(message, "grads among replicas") == [6, *sent]
    assert {title: set(reasons) for title, reasons in unquantized(message).items()} == {
        "weights": {"embedding", "one_rank", "vector"},
        "grads among replicas": {"vector"},
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exempt", [[], ["head.*", "embedding.*"]], ids=["bare", "root exempt"])
def test_sharded_blocks_in_a_replicated_root(group, exempt):
    """Each block is then a root of FSDP2's, and is not gathered again for backward."""
    model, mesh = initialized(Net(depth=2, hidden=128, inner=256)), line(group, "cpu")
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=BF16)
    replicate(model, mesh=mesh, mp_policy=BF16)

    def step():
        model(*model.batch(0)).backward()

    message = log_of(model, exempt=exempt)
    with counted(group) as added:
        step()
    ours = sent_by(step, group)
    with fp8comm.exact(model):
        stock = sent_by(step, group)
    assert message.startswith("fp8comm.fsdp: Net, 3 units: ")
    assert (
        promised_bytes(message) == [ours, stock] == [added["wire_bytes"], added["original_bytes"]]
    )
    assert unquantized(message)["weights"]["replicated"] == (2, ["embedding.weight", "head.weight"])


@pytest.mark.ranks(2)
def test_it_counts_and_names_the_tensors_of_each_direction(group):
    model = sharded(line(group, "cpu"))
    with logged() as messages:
        enable(model, grads=fp8comm.Recipe("mx", E5M2, stochastic=True), exempt=["*.1.down.*"])
    if dist.get_rank() != 0:
        assert not messages
        return
    [message] = messages
    assert {"Net,", "3"} <= set(message.splitlines()[0].split())
    assert [figures(message, title)[0] for title in ("weights", "grads")] == [3, 5]
    assert "block e2m5" in section(message, "weights")
    assert "mx e5m2 stochastic" in section(message, "grads")
    vectors = ["blocks.0.norm.weight", "blocks.0.norm.bias", "blocks.0.up.bias", "..."]
    in_both = {"vector": (6, vectors), "exempt": (1, ["blocks.1.down.weight"])}
    assert unquantized(message) == {
        "weights": in_both | {"embedding": (2, ["embedding.weight", "head.weight"])},
        "grads": in_both,
    }


@pytest.mark.ranks(2)
def test_ddp(group):
    layers = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 2))
    layers[1].bias.requires_grad_(False)
    model = DistributedDataParallel(layers, process_group=group)

    def step():
        model.zero_grad()
        model(torch.ones(1, 128)).sum().backward()

    step()  # DDP agrees on its buckets after the first.
    stock = sent_by(step, group)
    message = log_of(model, fp8comm.ddp.enable, exempt=["1.*"])
    # The padding depends on the buckets, which DDP makes later.
    assert promised_bytes(message) == [pytest.approx(sent_by(step, group), rel=0.02), stock]
    assert figures(message, "grads") == [1, *promised_bytes(message)]
    assert unquantized(message) == {
        "grads": {"vector": (1, ["0.bias"]), "exempt": (1, ["1.weight"])}
    }
    switched_off = log_of(model, fp8comm.ddp.enable, grads=None)
    assert promised_bytes(switched_off) is None
    assert figures(switched_off, "grads") == [stock]


@pytest.mark.ranks(1)
def test_it_shows_by_default_and_can_be_silenced(group):
    model = sharded(line(group, "cpu"))
    logger, shown = logging.getLogger("fp8comm"), io.StringIO()
    with mock.patch.object(logging.root, "handlers", []), mock.patch.object(sys, "stderr", shown):
        enable(model, weights=None)
        logger.setLevel(logging.WARNING)
        try:
            enable(model)
        finally:
            logger.setLevel(logging.INFO)
    assert shown.getvalue().count("fp8comm.fsdp: ") == 1
    assert unquantized(shown.getvalue())["weights"] == {}
