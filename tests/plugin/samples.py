"""Inputs and comparisons that the tests share."""

import functools
import math
import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8comm
import oracle

SCALINGS = ["tensor", "row", "block", "tile", "mx"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WIDE = [torch.float32, torch.bfloat16, torch.float16]
REDUCIBLE = [E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
BYTE_FLOATS = [*REDUCIBLE, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]

# Newer versions of PyTorch deprecate the older names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def pattern(*shape):
    """Survives a round trip exactly."""
    return (torch.arange(math.prod(shape)) % 15 - 7).reshape(shape).bfloat16()


def noise(*shape, dtype=torch.bfloat16, seed=0):
    """Heavy-tailed, so that neighbouring groups have different scales."""
    normal, exponent = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return (normal * exponent.exp()).to(dtype)


def every_byte(rank=0):
    return torch.arange(256, dtype=torch.uint8).roll(rank)


def random_sizes(draw, total, ranks):
    cuts = sorted(draw.randint(0, total) for _ in range(ranks - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]


def random_recipe(draw, scaling):
    return fp8comm.Recipe(scaling, draw.choice([E4M3, E5M2]), pow2=draw.random() < 0.3)


def stall(device, milliseconds):
    if device == "cuda":
        # It counts cycles, of a clock near 2 GHz.
        torch.cuda._sleep(milliseconds * 2_000_000)


def shard(whole, group, device, sizes=None, dim=0):
    return whole.split(sizes or whole.shape[dim] // group.size(), dim)[group.rank()].to(device)


def assert_same(actual, expected):
    wrong = oracle.differences(actual, expected)
    assert wrong == 0, f"{wrong} of {expected.numel()} elements differ:\n{actual}\n{expected}"


def assert_all_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, fp8comm.ScaledTensor):
            assert ours.recipe == theirs.recipe
            assert_all_same([ours.data, ours.scale], [theirs.data, theirs.scale])
        else:
            assert_same(ours.detach(), theirs.detach())


def assert_quantized(scaled, x, recipe):
    codes, scale = oracle.quantize(x, recipe.scaling, recipe.dtype, recipe.pow2)
    assert scaled.recipe == recipe
    assert_same(scaled.scale, scale)
    assert_same(scaled.data, codes)


@contextmanager
def counted(group):
    """Yields a dict that, afterwards, holds what the block added to the stats."""
    before, added = fp8comm.stats(group), {}
    yield added
    after = fp8comm.stats(group)
    added.update({key: after[key] - before[key] for key in after if key != "fallbacks"})


@contextmanager
def fallbacks(group):
    """Yields a dict that, afterwards, holds the fallbacks that the block added."""
    before, added = Counter(fp8comm.stats(group)["fallbacks"]), {}
    yield added
    added.update(Counter(fp8comm.stats(group)["fallbacks"]) - before)


@contextmanager
def temporary(group):
    """Destroys a new group afterwards. Yields None on the ranks outside it."""
    member = isinstance(group, dist.ProcessGroup)
    yield group if member else None
    if member:
        dist.destroy_process_group(group)


@contextmanager
def afresh(group, **environment):
    """Yields `group` with a new communicator, which reads `environment` and has made no call.

    It is not the one of backend "fp8", which later tests need as it is. A new group would do as
    well, but NCCL takes a second to connect one.
    """
    known = fp8comm._groups.communicators
    before = known.pop(group, None)
    try:
        apart = functools.partial(fp8comm._C.Communicator, shares=False)
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(fp8comm._C, "Communicator", apart),
        ):
            yield group
    finally:
        known.pop(group, None)
        if before is not None:
            known[group] = before


@contextmanager
def deterministic(enabled, fill=True):
    flags = torch.utils.deterministic
    was_enabled, filled = (
        torch.are_deterministic_algorithms_enabled(),
        flags.fill_uninitialized_memory,
    )
    torch.use_deterministic_algorithms(enabled)
    flags.fill_uninitialized_memory = fill
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)
        flags.fill_uninitialized_memory = filled


def assert_refused(function, refusals, group):
    """Each is (x, other arguments, error, message), and none may send anything."""
    with counted(group) as added:
        for x, arguments, error, message in refusals:
            with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
                function(x, **{"group": group} | arguments)
    assert added["collectives"] == 0
