"""Bytes, collectives, launches and memory."""

import gc

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_models import Bag, Net, line
from fsdp_pair import BF16, FP32_REDUCE, Pair
from samples import counted, deterministic
from test_streams import gpu_activity

HEADER = 16
# Of a [128, 256] shard, padded to 16 bytes.
SCALE_BYTES = {"tensor": 16, "row": 512, "block": 1024, "tile": 16, "mx": 1024}


def step_bytes(pair, group):
    """What the stats gain in forward and in backward."""
    with counted(group) as forward:
        pair.forward()
    with counted(group) as backward:
        pair.backward()
    pair.check()
    return forward, backward


def one_message(original_bytes, wire_bytes):
    return {
        "collectives": 1,
        "original_bytes": original_bytes,
        "wire_bytes": wire_bytes,
        "internode_bytes": 0,
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["row", "block", "tile", "mx"])
@pytest.mark.parametrize("policy", [BF16, FP32_REDUCE], ids=["bf16", "fp32 reduce"])
def test_a_weight_travels_at_a_byte_an_element(group, device, scaling, policy):
    pair = Pair(Bag((256, 256)), line(group, device), policy).enable(scaling, scaling)
    forward, backward = step_bytes(pair, group)
    wire_bytes = HEADER + 32768 + SCALE_BYTES[scaling]
    assert forward == one_message(2 * 32768, wire_bytes)
    assert backward == one_message(policy.reduce_dtype.itemsize * 32768, wire_bytes)


@pytest.mark.ranks(2)
def test_one_scale_costs_a_small_reduction_in_each_gather(group, device):
    pair = Pair(Bag((256, 256)), line(group, device), reshard_after_forward=True)
    forward, backward = step_bytes(pair.enable("tensor", None), group)
    assert backward == forward
    assert (forward["collectives"], forward["original_bytes"]) == (2, 2 * 32768)
    assert 4 <= forward["wire_bytes"] - (HEADER + 32768 + SCALE_BYTES["tensor"]) <= 16


@pytest.mark.ranks(2)
def test_a_compiled_weight_travels_alike(group, device):
    def wrap(model):
        model.bag.compile(backend="eager", fullgraph=True)

    pair = Pair(Bag((256, 256)), line(group, device), wrap=wrap, watch=False).enable()
    message = one_message(2 * 32768, HEADER + 32768 + SCALE_BYTES["block"])
    assert step_bytes(pair, group) == (message, message)


@pytest.mark.ranks(4)
def test_unquantized_tensors_share_the_message(group, device):
    """A gather's message counts once, and a reduction has one for each other rank."""
    pair = Pair(Bag((64, 128), (64, 128), (64,)), line(group, device)).enable(exempt=("*1",))
    forward, backward = step_bytes(pair, group)
    original_bytes = 2 * (2048 + 2048 + 16)
    wire_bytes = HEADER + 2048 + 16 * 4 + 2 * (2048 + 16)
    assert forward == one_message(original_bytes, wire_bytes)
    assert backward == one_message(3 * original_bytes, 3 * wire_bytes)


MANY = [(64, 64)] * 256


@pytest.mark.ranks(2)
def test_256_parameters_take_one_collective_each_way(group, device):
    pair = Pair(Bag(*MANY), line(group, device)).enable()
    message = one_message(2 * 256 * 2048, HEADER + 256 * (2048 + 32 * 4))
    assert step_bytes(pair, group) == (message, message)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["block", "tensor"])
def test_launches_do_not_grow_with_the_parameters(group, gpu, scaling):
    def activity(shapes):
        pair = Pair(Bag(*shapes), line(group, gpu), watch=False).enable(scaling, scaling)
        model, batch = pair.model, pair.batch()
        model(*batch).backward()
        kernels, copies, fills = gpu_activity(model.unshard)
        loss = model(*batch)
        # The others of backward are the model's, and FSDP2's copy-in.
        ours = [name for name in gpu_activity(loss.backward)[0] if "fp8comm" in name]
        return kernels, ours, copies + fills

    with deterministic(False):
        one, many = activity(MANY[:1]), activity(MANY)
    assert 0 < len(many[0]) == len(one[0]), (many[0], one[0])
    assert 0 < len(many[1]) == len(one[1]), (many[1], one[1])
    # A launch may need its list of tensors copied to the GPU.
    assert len(many[2]) <= len(one[2]) + len(one[0]), many[2]


def deep_pair(depth, width, mesh, checkpointed):
    def wrap(model):
        for index, block in enumerate(model.blocks if checkpointed else []):
            model.blocks[index] = checkpoint_wrapper(block)

    return Pair(Net(depth, width, width), mesh, wrap=wrap, watch=False)


CHECKPOINTED = pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])


@pytest.mark.ranks(2)
@CHECKPOINTED
def test_unsharded_bytes_are_flat_in_depth(group, device, checkpointed):
    def peak(depth):
        pair = deep_pair(depth, 16, line(group, device), checkpointed).enable()
        weights, totals = set(), []

        def measure(*_):
            totals.append(sum(weight.untyped_storage().nbytes() for weight in weights))

        def watch(linear, arguments, output):
            weights.add(linear.weight)
            measure()
            output.register_hook(measure)

        for block in pair.model.blocks:
            block.up.register_forward_hook(watch)
        pair.run.forward(pair.batch())
        pair.run.backward()
        measure()
        return max(totals), totals[-1]

    assert [peak(8), peak(16)] == [(2 * 16 * 16, 0)] * 2


@pytest.mark.ranks(2)
@CHECKPOINTED
def test_peak_gpu_memory_is_flat_in_depth(group, gpu, checkpointed):
    width = 512

    def peak(depth):
        """Above the shards and their gradients, which are there from the first backward on."""
        pair = deep_pair(depth, width, line(group, gpu), checkpointed).enable("tile")
        model, batch = pair.model, pair.batch()
        model(*batch).backward()
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        model(*batch).backward()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    # Eight more layers' activations take less than one block's codes.
    assert peak(16) - peak(8) < 2 * width * width
