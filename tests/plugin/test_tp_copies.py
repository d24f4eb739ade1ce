"""Each tensor-parallel peer has a data-parallel group of its own, yet copies must stay equal."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _localize_dtensor
from torch.nn.parallel import DistributedDataParallel

import fp8comm
import tp_copies
from fp8comm import _topology
from fp8comm.ddp import _positions
from fsdp_models import grid
from programs import run
from samples import assert_same
from tp_copies import KINDS, NODE_CASES, RANKS, Outcome, build, train

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def on_nodes(tmp_path_factory):
    """Each rank's outcomes, by case."""
    folder = tmp_path_factory.mktemp("copies")
    run(tp_copies.__file__, folder, enable=None, cwd=folder)
    return [torch.load(folder / f"rank-{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("case", NODE_CASES, ids=lambda case: "-".join(map(str, case)))
def test_groups_that_lie_over_nodes(on_nodes, case):
    kind, layout, _, declared = case
    outcomes = [Outcome(*rank[case]) for rank in on_nodes]
    for first, second in zip(outcomes[::2], outcomes[1::2], strict=True):
        assert_same(first.gradients, second.gradients)
    # Of undeclared peers, a group knows only that its own nodes are unequal.
    is_safe = layout == "one level" or (layout == "alike" and declared)
    has_unit_without_copies = declared and kind != "ddp"
    assert {outcome.compresses for outcome in outcomes} == {is_safe or has_unit_without_copies}
    assert ("tp_copies" not in outcomes[0].fallbacks) == is_safe
    assert ("FP8COMM_RANKS_PER_NODE=1" not in outcomes[0].log) == is_safe


def assert_peers_agree(outcome, mesh):
    both = [None, None]
    dist.all_gather_object(both, outcome, mesh.get_group("inner"))
    assert_same(both[0].gradients, both[1].gradients)


def asking(least_saving):
    return mock.patch.object(_topology, "least_saving", return_value=least_saving)


@pytest.mark.ranks(4)
@each_kind
@pytest.mark.parametrize("second", [0, 1 << 30])
def test_groups_on_different_links(group, device, kind, second):
    mesh = grid(device, 2, 2)
    with asking([0, second][mesh.get_local_rank("inner")]):
        outcome = train(build(kind, mesh, apart=False), mesh)
    assert_peers_agree(outcome, mesh)
    assert outcome.compresses == (second == 0)


@pytest.mark.ranks(4)
@each_kind
def test_undeclared_peers_whose_links_may_differ(group, kind):
    mesh = grid("cpu", 2, 2)
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="3"),
        asking([0, 1 << 30][mesh.get_local_rank("inner")]),
    ):
        outcome = train(build(kind, mesh, declared=False), mesh)
    assert_peers_agree(outcome, mesh)
    assert outcome.compresses


@pytest.mark.ranks(4)
def test_a_call_on_a_part_knows_the_peers_of_the_whole(group):
    mesh = grid("cpu", 2, 2)
    model = build("fsdp", mesh)
    with asking([0, 1 << 30][mesh.get_local_rank("inner")]):
        fp8comm.enable(model)
        assert_peers_agree(train(model, mesh, model[0]), mesh)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("kind", "exact"), [*((k, "weights") for k in KINDS), ("fsdp", "grads")])
def test_uneven_parts_agree_on_either_side_of_what_pays(group, kind, exact):
    mesh, pays, too_much = grid("cpu", 2, 2), 0, 1 << 17
    # The peers have 65 rows and 64. A row saves more than 128 bytes.
    while too_much - pays > 128:
        between = (pays + too_much) // 2
        with asking(between):
            outcome = train(build(kind, mesh, rows=129, apart=False), mesh, **{exact: None})
        assert_peers_agree(outcome, mesh)
        pays, too_much = (between, too_much) if outcome.compresses else (pays, between)
    assert 0 < pays < too_much < 1 << 17


@pytest.mark.ranks(4)
@pytest.mark.parametrize("grads", ["auto", "row", fp8comm.Recipe(stochastic=True)], ids=str)
# Of one row the second peer gets nothing, which FSDP2 cannot reduce.
@pytest.mark.parametrize(("kind", "rows"), [*((kind, 129) for kind in KINDS), ("ddp", 1)])
def test_uneven_parts_round_the_copies_alike(group, device, kind, grads, rows):
    mesh = grid(device, 2, 2)
    # With a bucket for each matrix, one holds nothing that is quantized.
    model = build(kind, mesh, rows, apart=False, bucket_cap_mb=0.001)
    outcome = train(model, mesh, grads=grads)
    assert_peers_agree(outcome, mesh)
    draws_by_bucket = kind == "ddp" and isinstance(grads, fp8comm.Recipe)
    assert outcome.compresses != draws_by_bucket


class CopyAndPart(nn.Module):
    def __init__(self, peers):
        super().__init__()
        self.copy, self.part = nn.Linear(128, 67, bias=False), nn.Linear(128, 129, bias=False)
        _localize_dtensor(parallelize_module(self.part, peers, ColwiseParallel()))

    def forward(self, x):
        return self.copy(x).square().sum() + (x @ self.part.weight.mT).sum()


@pytest.mark.ranks(4)
def test_a_copy_in_different_buckets_among_many_ranks(group):
    mesh = grid("cpu", 2, 2)
    torch.manual_seed(0)
    # The first peer's 65 rows fill a bucket. The second's 64 share theirs with the copy.
    model = DistributedDataParallel(
        CopyAndPart(mesh["inner"]),
        process_group=mesh.get_group("outer"),
        bucket_cap_mb=64.5 * 512 / 2**20,
    )
    fp8comm.enable(model)
    torch.manual_seed(mesh.get_local_rank("outer"))
    with mock.patch.object(_positions, "_MOST_RANKS", 1):
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(8, 128)).backward()
    both = [None, None]
    dist.all_gather_object(both, model.module.copy.weight.grad, mesh.get_group("inner"))
    assert_same(*both)
