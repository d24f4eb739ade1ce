"""When units are gathered and resharded, and that no order of calls makes a scale stale."""

import functools

import pytest
import torch

from fsdp_models import Bag, Net, line
from fsdp_pair import Pair
from fsdp_reference import local

# Its scales span ranks, so each gather takes a reduction of magnitudes too.
SPANNING = "tile"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("reshard", "regathers"), [(None, 2), (True, 3), (False, 0), (2, 3)])
def test_reshard_after_forward(group, device, reshard, regathers):
    pair = Pair(Net(), line(group, device), reshard_after_forward=reshard).enable(SPANNING)
    assert pair.train().check()["collectives"] == 2 * (9 + 2 * regathers)


@pytest.mark.ranks(4)
def test_resharding_to_fewer_ranks(group, device):
    """One unit, since FSDP2 connects new groups for each."""
    pair = Pair(Bag((300, 130), (5, 160), (9,)), line(group, device), reshard_after_forward=2)
    sent = pair.enable(SPANNING).train().check()
    assert sent == {"collectives": 6, "vector": 4, "post_forward_regather": 4}


@pytest.mark.ranks(2)
def test_staying_unsharded_between_microbatches(group, device):
    pair = Pair(Net(), line(group, device), reshard_after_forward=False).enable(SPANNING)
    for last in (False, False, True):
        pair.model.set_reshard_after_backward(last)
        pair.twin.reshard_after_backward = last
        pair.forward()
        pair.backward(scatter=last)
    pair.step()
    assert pair.train(1).check()["collectives"] == 2 * 9


def prefetch_two_ahead(model):
    blocks = list(model.blocks)
    model.set_modules_to_forward_prefetch(blocks[:2])
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][:2])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:2])


@pytest.mark.ranks(1, 2)
def test_explicit_prefetch(group, device):
    pair = Pair(Net(3), line(group, device)).enable(SPANNING)
    prefetch_two_ahead(pair.model)
    pair.train().check()


@pytest.mark.ranks(1, 2)
def test_a_mistargeted_prefetch_is_dropped(group, device):
    """The skipped block's weights then change, with the message of the old ones unread."""
    pair = Pair(Net(), line(group, device)).enable(SPANNING)
    pair.model.blocks[0].set_modules_to_forward_prefetch([pair.model.blocks[1]])
    pair.train(1).forward(skip=1)
    pair.twin.count_gather("blocks.1")
    pair.backward()
    pair.step()
    for side in (pair.twin, pair.run):
        local(side.shards["blocks.1.up.weight"]).mul_(4)
    pair.train(1).check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("how", ["blocking", "async", "async and never awaited"])
def test_manual_unshard(group, device, how):
    pair = Pair(Net(), line(group, device)).enable(SPANNING)
    for _ in range(2):
        pair.twin.unshard("", "blocks.1")
        modules = (pair.model, pair.model.blocks[1])
        handles = [module.unshard(async_op=how != "blocking") for module in modules]
        if how == "async":
            for handle in reversed(handles):
                handle.wait()
        pair.train(1)
    pair.check()


@pytest.mark.ranks(2)
def test_manual_reshard_before_backward(group, device):
    pair = Pair(Net(), line(group, device), reshard_after_forward=False).enable(SPANNING)
    for _ in range(2):
        pair.forward()
        pair.model.blocks[0].reshard()
        pair.twin.reshard("blocks.0")
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.ranks(2)
def test_a_unit_that_some_steps_skip(group, device):
    pair = Pair(Net(), line(group, device)).enable(SPANNING)
    for skip in (0, None, 1, None):
        pair.forward(skip=skip)
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.ranks(2)
def test_two_forwards_before_one_backward(group, device):
    pair = Pair(Net(), line(group, device)).enable(SPANNING)
    for _ in range(2):
        pair.forward()
        pair.train(1)
        # FSDP2 reshards a block after its part in each forward's backward.
        for path in pair.model.units:
            pair.twin.count_gather(path)
    pair.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_evaluation_between_steps(group, device, mode):
    pair = Pair(Net(1), line(group, device), reshard_after_forward=True).enable(SPANNING)
    for _ in range(2):
        pair.train(1)
        pair.model.eval()
        batch = pair.batch()
        with torch.no_grad():
            pair.twin.forward(batch)
        with getattr(torch, mode)():
            pair.run.forward(batch)
        pair.model.train()
    pair.train(1).check()


@pytest.mark.ranks(2)
def test_evaluation_between_forward_and_backward(group, device):
    pair = Pair(Net(), line(group, device)).enable(SPANNING)
    for _ in range(2):
        pair.forward()
        with torch.no_grad():
            pair.forward()
        pair.backward()
        pair.step()
    pair.check()


@pytest.mark.ranks(2)
def test_fused_adamw(group, device):
    """It bumps no version counter. The steps are large enough to change every scale."""
    optimizer = functools.partial(torch.optim.AdamW, lr=0.05, fused=True)
    Pair(Net(), line(group, device), optimizer=optimizer).enable("tensor").train(3).check()


def write_through_data(model, value):
    local(model.bag.w0).data.fill_(value)


def load(model, value, **options):
    state = {name: torch.full_like(x, value) for name, x in model.state_dict().items()}
    model.load_state_dict(state, **options)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("scaling", ["tensor", "tile"])
@pytest.mark.parametrize(
    "write",
    [write_through_data, load, functools.partial(load, assign=True)],
    ids=["data", "load", "assign"],
)
def test_weights_of_1_and_then_of_4(group, device, scaling, write):
    model = Pair(Bag((5, 160)), line(group, device), watch=False).enable(scaling).model
    ones = torch.ones(5, 160, device=device)
    seen = []
    model.bag.register_forward_hook(lambda bag, *_: seen.append(bag.w0.detach().clone()))
    for value in (1, 4):
        write(model, value)
        model(ones).backward()
    for value in (16, 0.25):
        write(model, value)
        model.unshard()
        seen.append(model.bag.w0.detach().clone())
        model.reshard()
    assert [weight.unique().tolist() for weight in seen] == [[1], [4], [16], [0.25]]
