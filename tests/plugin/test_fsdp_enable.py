"""The arguments, refusals and log of fsdp.enable, and switching it on and off."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import fp8comm
from fsdp_models import Net, initialized, line
from fsdp_pair import BF16, traffic
from logs import logged
from reference import over_the_wire
from samples import E5M2, assert_same

BLOCK, AUTO = fp8comm.Recipe(), fp8comm.Recipe("block", "e2m5")
# These tests read the rounded weights of a head.
enable = partial(fp8comm.fsdp.enable, include=["*"])


def sharded(group, device, wrap=lambda block: block, policy=BF16, **options):
    """The model, and its master weights by their unwrapped names."""
    model = initialized(Net(**options)).to(device)
    masters = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    for index, block in enumerate(model.blocks):
        model.blocks[index] = wrap(block)
    for unit in [*model.blocks, model]:
        fully_shard(unit, mesh=line(group, device), mp_policy=policy)
    return model, masters


def loss_of(model):
    device = next(model.parameters()).device
    return model(*(x.to(device) for x in model.batch(0)))


def step(model):
    """What a forward and a backward add to the counters."""
    before = traffic()
    loss_of(model).backward()
    return traffic() - before


def gathered(unit, path):
    unit.unshard()
    weight = unit.get_parameter(path).detach().cpu().clone()
    unit.reshard()
    return weight


def test_a_model_needs_a_unit():
    with pytest.raises(ValueError, match=r"fsdp\.enable: model, a Linear, has no FSDP2 unit"):
        enable(nn.Linear(4, 4))
    with pytest.raises(TypeError, match=r"fsdp\.enable: model is a list"):
        enable([nn.Linear(4, 4)])


@pytest.mark.ranks(2)
def test_a_refused_call_changes_nothing(group):
    model, masters = sharded(group, "cpu")
    enable(model, weights="row", grads=None)
    expected = step(model)
    for arguments, error, message in [
        ({"weights": "blocks"}, ValueError, "weights: .*'blocks'.*tensor, row, block, tile, mx"),
        ({"grads": "fp8"}, ValueError, "grads: .*'fp8'"),
        ({"weights": True}, TypeError, "weights is True; it takes a Recipe"),
        ({"grads": E5M2}, TypeError, "grads is torch.float8_e5m2"),
        ({"weights": fp8comm.Recipe(stochastic=True)}, ValueError, "weights is stochastic"),
        ({"exempt": "head.*"}, TypeError, r"exempt is the string 'head\.\*'"),
        ({"exempt": None}, TypeError, "exempt is None"),
        ({"exempt": [model.head]}, TypeError, "exempt holds a Linear"),
        ({"exempt": ["head.*", "head"]}, ValueError, "exempt has 'head', which matches no"),
        ({"include": "head.*"}, TypeError, "include is the string"),
        ({"include": ["tail.*"]}, ValueError, "include has 'tail"),
        ({"exempt": ["HEAD.*"]}, ValueError, "exempt has 'HEAD"),
    ]:
        with logged() as messages, pytest.raises(error, match=f"fsdp.enable: {message}"):
            enable(model, **arguments)
        assert not messages
    with pytest.raises(ValueError, match="a Linear, has no FSDP2 unit"):
        enable(model.head)
    assert step(model) == expected
    row = over_the_wire(masters["head.weight"], fp8comm.Recipe("row"), torch.bfloat16)
    assert_same(gathered(model, "head.weight"), row)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["_all_gather_result", "_reduce_scatter_comm", "_orig_size"])
def test_a_pytorch_without_a_private_name_is_refused(group, name):
    model, _ = sharded(group, "cpu")
    unit = model.blocks[1]._get_fsdp_state()._fsdp_param_group
    delattr(unit.fsdp_params[0] if name == "_orig_size" else unit, name)
    with pytest.raises(NotImplementedError, match=f"no FSDP.*{name}; .*PyTorch 2.11 to 2.16"):
        enable(model)


@pytest.mark.ranks(1)
def test_a_call_during_forward_is_refused(group):
    model, _ = sharded(group, "cpu")
    model.head.register_forward_pre_hook(lambda *_: enable(model))
    with pytest.raises(RuntimeError, match="Net is in its forward or backward"):
        loss_of(model)


@pytest.mark.ranks(2)
def test_part_of_a_unit_is_refused(group):
    model = Net()
    fully_shard(list(model.blocks), mesh=line(group, "cpu"))
    fully_shard(model, mesh=line(group, "cpu"))
    with pytest.raises(ValueError, match="shares a unit with a LayerNorm outside it"):
        enable(model.blocks[0])
    enable(model.blocks, weights=None)
    assert step(model)["collectives"] == 1


@pytest.mark.ranks(2)
def test_switching_between_steps(group, device):
    model, masters = sharded(group, device)
    master, keys = masters["blocks.0.up.weight"], list(model.state_dict())
    shards = list(model.parameters())
    results = []
    # Three units, of which the root is not gathered again in backward.
    for weights, grads, collectives in [
        (None, None, 0),
        ("block", "block", 8),
        ("mx", None, 5),
        (None, "mx", 3),
        (None, None, 0),
    ]:
        enable(model, weights=weights, grads=grads)
        model.zero_grad()
        assert step(model)["collectives"] == collectives
        results.append([p.grad.to_local().clone() for p in model.parameters()])
        expected = over_the_wire(master, fp8comm.Recipe(weights)) if weights else master
        assert_same(gathered(model.blocks[0], "up.weight"), expected.bfloat16())
    for first, last in zip(results[0], results[-1], strict=True):
        assert_same(last, first)
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), shards, strict=True))
    assert {(type(p), type(p._local_tensor)) for p in shards} == {(DTensor, torch.Tensor)}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("left", ["unsharded", "in flight"])
def test_weights_from_before_a_call_are_not_used_after_it(group, device, left):
    model, masters = sharded(group, device)
    master = masters["head.weight"]
    with torch.no_grad():
        loss_of(model)
    for weights, expected in [("block", over_the_wire(master, BLOCK)), (None, master)]:
        model.reshard()
        model.unshard(async_op=left == "in flight")
        enable(model, weights=weights)
        assert_same(gathered(model, "head.weight"), expected.bfloat16())


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("before", "after"), [(None, "block"), ("block", None), ("block", "mx")])
def test_a_backward_cannot_cross_a_change_of_weights(group, before, after):
    model, _ = sharded(group, "cpu")
    enable(model, weights=before)
    loss = loss_of(model)
    enable(model, weights=after)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_a_module_that_watches_its_attributes_is_told_of_each_swap(group):
    lstm = initialized(nn.LSTM(128, 8))
    master = lstm.weight_ih_l0.detach().clone()
    enable(fully_shard(lstm, mesh=line(group, "cpu")))
    lstm.unshard()
    seen = lstm._flat_weights[0].detach().clone()
    lstm.reshard()
    assert_same(seen, over_the_wire(master, AUTO))
    assert isinstance(lstm._flat_weights[0], DTensor)


@pytest.mark.ranks(2)
def test_a_manual_unshard_follows_changes_to_the_shards(group):
    model, _ = sharded(group, "cpu")
    enable(model)
    seen = []
    for trainable in (True, False, True):
        model.requires_grad_(trainable)
        model.unshard()
        seen.append(model.head.weight.requires_grad)
        model.reshard()
    assert seen == [True, False, True]
    model.to("meta")
    with pytest.raises(RuntimeError, match="still on meta device"):
        model.unshard()


@pytest.mark.ranks(2)
def test_the_last_call_wins_for_its_units(group, device):
    model, masters = sharded(group, device)
    enable(model, exempt=["*.down.weight"])
    enable(model.blocks[1], weights="tile", exempt=["up.weight"])
    seen = {
        f"blocks.{index}.{name}.weight": gathered(model.blocks[index], f"{name}.weight")
        for index in range(2)
        for name in ("up", "down")
    }
    recipes = {"blocks.0.up.weight": AUTO, "blocks.1.down.weight": fp8comm.Recipe("tile")}
    for name, weight in seen.items():
        expected = over_the_wire(masters[name], recipes[name]) if name in recipes else masters[name]
        assert_same(weight, expected.bfloat16())


@pytest.mark.ranks(2)
def test_names_have_no_wrappers(group):
    model, masters = sharded(group, "cpu", checkpoint_wrapper, tied=True)
    compiled = torch.compile(model, backend="eager")
    # Its constructor would broadcast the shards.
    outer = nn.parallel.DistributedDataParallel.__new__(nn.parallel.DistributedDataParallel)
    nn.Module.__init__(outer)
    outer.module = compiled
    enable(outer, exempt=iter(["blocks.0.up.weight", "head.weight"]))
    exact = gathered(model.blocks[0], "up.weight"), gathered(model, "embedding.weight")
    rounded = gathered(model.blocks[1], "up.weight")
    assert_same(exact[0], masters["blocks.0.up.weight"].bfloat16())
    assert_same(exact[1], masters["embedding.weight"].bfloat16())
    assert_same(rounded, over_the_wire(masters["blocks.1.up.weight"], AUTO, torch.bfloat16))
    with pytest.raises(ValueError, match="matches no parameter"):
        enable(outer, exempt=["*_checkpoint_wrapped_module*"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("master", "unsharded", "reasons"),
    [
        (torch.bfloat16, torch.float32, {"vector": 3}),
        (torch.float16, torch.bfloat16, {"vector": 3}),
        (torch.float64, torch.bfloat16, {"dtype": 5}),
        (torch.float32, torch.float64, {"dtype": 5}),
    ],
    ids=str,
)
def test_a_master_dtype_that_changes_after_the_first_gather(
    group, device, master, unsharded, reasons
):
    model, masters = sharded(group, device, policy=MixedPrecisionPolicy(unsharded))
    enable(model, weights="block")
    block = model.blocks[0]
    gathered(block, "up.weight")
    model.to(master)
    before = traffic()
    weight, bias = gathered(block, "up.weight"), gathered(block, "up.bias")
    assert traffic() - before == {"collectives": 2} | {why: 2 * n for why, n in reasons.items()}
    whole = masters["blocks.0.up.weight"].to(master)
    assert_same(weight.float(), _rounded(whole, unsharded, "dtype" not in reasons).float())
    assert_same(bias.float(), masters["blocks.0.up.bias"].to(master).to(unsharded).float())
    assert weight.dtype == bias.dtype == unsharded


def _rounded(whole, dtype, quantized):
    return over_the_wire(whole, BLOCK, dtype) if quantized else whole.to(dtype)


@pytest.mark.ranks(2)
def test_a_backward_prefetch_that_nothing_used_serves_no_forward(group, device):
    model, masters = sharded(group, device)
    enable(model, weights="tensor")
    first, second = model.blocks
    model.set_is_last_backward(False)
    second.set_modules_to_backward_prefetch([first])
    step(model)
    model(*(x.to(device) for x in model.batch(0)), skip=0).backward()
    with torch.no_grad():
        first.up.weight.mul_(4)
    expected = over_the_wire(4 * masters["blocks.0.up.weight"], fp8comm.Recipe("tensor"))
    assert_same(gathered(first, "up.weight"), expected.bfloat16())
