"""The environment variables that a group's first use reads."""

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import Recipe
from samples import E4M3, E5M2, afresh, assert_same, pattern

COLLECTIVES = {
    "all_gather": fp8comm.all_gather,
    "broadcast": lambda x, recipe, group: fp8comm.broadcast(x, 0, recipe, group=group),
    "all_to_all": fp8comm.all_to_all,
    "reduce_scatter": fp8comm.reduce_scatter,
    "all_reduce": fp8comm.all_reduce,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", ["FP8COMM_CHUNK_BYTES", "FP8COMM_CHECK", "FP8COMM_RANKS_PER_NODE", "FP8COMM_TRANSPORT"]
)
def test_a_misspelt_value(group, name):
    with afresh(group, **{name: "lots"}), pytest.raises(ValueError, match=f"{name}.*lots"):
        fp8comm.all_gather(torch.ones(4), group=group)


@pytest.mark.ranks(2)
def test_check_passes_ranks_that_agree(group, device):
    def call_each():
        x = pattern(4, 256).to(device)
        return [call(x.clone(), "block", group=group) for call in COLLECTIVES.values()]

    expected = call_each()
    with afresh(group, FP8COMM_CHECK="1"):
        checked = call_each()
    for actual, unchecked in zip(checked, expected, strict=True):
        assert_same(actual, unchecked)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_check_names_the_ranks_and_the_field(group, device, name):
    ones = torch.ones(100, device=device)
    disagreements = [
        ((ones, "block"), (ones.repeat(2), "block"), "(shape|sizes)"),
        ((ones, Recipe()), (ones, Recipe(dtype=E5M2)), "dtype"),
        ((ones, "block"), (ones, "mx"), "scaling"),
        ((ones.to(E4M3), "block"), (ones.to(E5M2), "block"), "dtype"),
    ]
    for *arguments, field in disagreements:
        message = rf"{name} #.*rank [01] and rank [01] differ in .*{field}"
        with afresh(group, FP8COMM_CHECK="1"), pytest.raises(dist.DistBackendError, match=message):
            COLLECTIVES[name](*arguments[group.rank()], group=group)


@pytest.mark.ranks(2)
def test_check_finds_different_collectives(group, device):
    call = [fp8comm.all_gather, fp8comm.all_reduce][group.rank()]
    with afresh(group, FP8COMM_CHECK="1"), pytest.raises(dist.DistBackendError, match="operation"):
        call(torch.ones(256, device=device), group=group)
