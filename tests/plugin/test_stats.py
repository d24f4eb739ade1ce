import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8comm
from samples import E4M3, counted, temporary

NOTHING = {"collectives": 0, "original_bytes": 0, "wire_bytes": 0, "internode_bytes": 0}


@pytest.mark.ranks(2, 4)
def test_block_sends_at_most_52_percent(group, device):
    x = torch.ones(64, 1024, dtype=torch.bfloat16, device=device)
    with counted(group) as added, counted(None) as added_overall:
        fp8comm.all_gather(x, group=group)
    assert added == added_overall
    assert added["collectives"] == 1
    assert added["original_bytes"] == x.nbytes
    assert x.numel() * (1 + 4 / 128) <= added["wire_bytes"] <= 0.52 * x.nbytes
    assert added["internode_bytes"] == 0


@pytest.mark.ranks(1)
def test_one_rank_sends_nothing(group, device):
    with counted(group) as added:
        fp8comm.all_gather(torch.ones(256, device=device), group=group)
    assert added == NOTHING


@pytest.mark.ranks(4)
@pytest.mark.parametrize("backend", ["fp8", "gloo"])
def test_totals_outlive_a_group_and_do_not_keep_it(group, backend):
    with counted(None) as overall, counted(group) as on_world:
        fresh = dist.new_group(backend=backend)
        with temporary(fresh):
            at_first = fp8comm.stats(fresh)
            with counted(fresh) as on_fresh:
                fp8comm.all_gather(torch.ones(256), group=fresh)
        watcher = weakref.ref(fresh)
        del fresh
        gc.collect()
    assert watcher() is None
    assert at_first == NOTHING | {"fallbacks": {}}
    assert on_world == NOTHING
    assert overall == on_fresh != NOTHING


@pytest.mark.ranks(4)
def test_the_backends_moves_are_counted_by_node(group):
    rank, x = group.rank(), torch.zeros(64).to(E4M3)
    calls = [
        (lambda g: dist.all_gather([x.clone() for _ in range(4)], x, g), 64, 64),
        (lambda g: dist.all_to_all_single(x.clone(), x, group=g), 48, 32),
        # On 2.16, dist.broadcast hands the backend a view as bytes.
        (lambda g: g.broadcast(x, 0).wait(), *[(64, 64), (0, 0)][rank != 0]),
        (
            lambda g: dist.gather(x, None if rank else [x.clone() for _ in range(4)], 0, g),
            64 * (rank > 0),
            64 * (rank > 1),
        ),
        (lambda g: dist.reduce_scatter(x[:16].clone(), list(x.chunk(4)), group=g), 48, 32),
    ]
    seen = []
    with (
        mock.patch.dict(os.environ, FP8COMM_RANKS_PER_NODE="2"),
        temporary(dist.new_group()) as fresh,
    ):
        for call, *_ in calls:
            with counted(fresh) as added:
                call(fresh)
            seen.append((added["wire_bytes"], added["internode_bytes"]))
    assert seen == [(wire, internode) for _, wire, internode in calls]
