"""Groups of several nodes, and the NCCL backends of their links."""

import os
import pickle
import threading
import time
from datetime import timedelta
from functools import reduce
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

import fp8comm
import programs
from fp8comm._compat import links
from fsdp_models import Net, line
from fsdp_pair import Pair
from reference import over_the_wire
from samples import afresh, assert_same, counted, noise, temporary

BLOCK = fp8comm.Recipe("block")


def sum_by_nodes(slices, owner, width):
    """As docs/numerics.md has it. The last node may be smaller than the others."""
    terms = []
    for first in range(0, len(slices), width):
        node = range(len(slices))[first : first + width]
        holder = node[owner % width % len(node)]
        parts = [
            slices[r].float() if r == holder else over_the_wire(slices[r], BLOCK) for r in node
        ]
        terms += parts if owner in node else [over_the_wire(reduce(torch.add, parts), BLOCK)]
    return reduce(torch.add, terms)


def check_gather_and_sums(group, device, ranks_per_node):
    rank, inputs = group.rank(), [noise(240, 512, seed=seed) for seed in range(group.size())]
    x = inputs[rank].to(device)
    sizes = [0, *[1] * (group.size() - 2), 242 - group.size()]
    gathered = fp8comm.all_gather(x, group=group)
    parts = [fp8comm.reduce_scatter(x, sizes=given, group=group) for given in (None, sizes)]
    total = fp8comm.all_reduce(x.clone(), group=group)
    totals = [torch.empty_like(total) for _ in inputs]
    dist.all_gather(totals, total, group)

    assert_same(gathered, over_the_wire(torch.cat(inputs), BLOCK, x.dtype))
    for part, split in zip(parts, (240 // group.size(), sizes), strict=True):
        slices = [whole.split(split)[rank] for whole in inputs]
        if part.numel():
            assert_same(part, sum_by_nodes(slices, rank, ranks_per_node).to(x.dtype))
    for theirs in totals:
        assert_same(total, theirs)
    exact = torch.stack(inputs).double().sum(0)
    assert (total.cpu() - exact).norm() < 0.05 * exact.norm()


@pytest.mark.ranks(4, backends=["fp8", "gloo"])
@pytest.mark.parametrize("ranks_per_node", [2, 3])
@pytest.mark.parametrize("chunk", ["256M", "96K"])
def test_equal_and_unequal_nodes_give_the_oracles_bits(group, device, ranks_per_node, chunk):
    with afresh(group, FP8COMM_RANKS_PER_NODE=str(ranks_per_node), FP8COMM_CHUNK_BYTES=chunk):
        check_gather_and_sums(group, device, ranks_per_node)


@pytest.mark.ranks(4)
def test_sends_to_only_some_ranks_keep_their_slices_apart(group, device):
    """One slice is empty, and two are of one size. The GPU is idle, so memory is reused at once."""
    for _ in range(3):
        check_gather_and_sums(group, device, 4)


@pytest.mark.parametrize("method", ["abort", "shutdown"])
def test_a_group_written_in_python_still_ends(method):
    class Inherits(dist.ProcessGroup):
        pass

    class Extends(dist.ProcessGroup):
        ended = 0

        def abort(self):
            self.ended += 1
            super().abort()

        def shutdown(self):
            self.ended += 1
            super().shutdown()

    links._make_links_follow_their_groups()
    getattr(Inherits(0, 1), method)()
    getattr(extended := Extends(0, 1), method)()
    assert extended.ended == 1


@pytest.mark.ranks(4)
def test_peer_memory_is_the_link_within_each_node(group, device):
    settings = {"FP8COMM_TRANSPORT": "peer", "FP8COMM_CHUNK_BYTES": "96K"}
    with afresh(group, FP8COMM_RANKS_PER_NODE="2", **settings):
        check_gather_and_sums(group, device, 2)
        stats = fp8comm._groups.communicator(group).stats()
    assert stats.collectives == 2 * stats.peer_collectives > 0


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ranks_per_node", ["2", "3"])
def test_fsdp_gathers_the_same_bits_on_two_levels(group, device, ranks_per_node):
    with afresh(group, FP8COMM_RANKS_PER_NODE=ranks_per_node):
        pair = Pair(Net(1), line(group, device)).enable("tile", "block")
        with counted(group) as added, torch.no_grad():
            pair.forward()
    pair.check_bits()
    assert added["internode_bytes"] > 0


@pytest.mark.ranks(4)
@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_reduce"])
def test_every_rank_hears_of_one_that_is_lost_on_either_level(group, collective):
    """Rank 3 shares a node with rank 2 and a place with rank 1. Rank 0 never talks to it."""
    timeout, x = 0.5, torch.ones(8, 256)
    with (
        temporary(dist.new_group(backend="gloo")) as doomed,
        afresh(doomed, FP8COMM_RANKS_PER_NODE="2"),
    ):
        getattr(fp8comm, collective)(x, group=doomed)
        doomed.set_timeout(timedelta(seconds=timeout))
        dist.all_reduce(torch.ones(1), group=group)
        start, error = time.monotonic(), None
        if group.rank() != 3:
            with pytest.raises(dist.DistBackendError) as error:
                getattr(fp8comm, collective)(x, group=doomed)
        seconds = time.monotonic() - start
        dist.all_reduce(torch.ones(1), group=group)
    assert error is None or f"{collective} #2" in str(error.value)
    assert seconds < timeout + 2


def links_of(group):
    entries = pickle.loads(c10d._dump_nccl_trace(includeStackTraces=False)).get("entries", [])
    names = {entry["pg_id"]: entry["process_group"][0] for entry in entries}.values()
    return sorted(name for name in names if name.startswith(f"{group.group_name}/"))


@pytest.mark.ranks(4)
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its flight recorder leaves links out")
def test_a_plain_nccl_group_makes_each_link_once(group, gpu):
    rank = group.rank()
    with temporary(dist.new_group(backend="nccl")) as plain:
        for _ in range(2):
            with afresh(plain, FP8COMM_RANKS_PER_NODE="2"):
                check_gather_and_sums(plain, gpu, 2)
        name, made = plain.group_name, links_of(plain)
    places = f"network/{rank % 2}", f"network_gathers/{rank % 2}", f"node/{rank // 2 * 2}"
    assert made == [f"{name}/{place}" for place in places]


def test_eight_ranks_share_their_nodes_link_among_subgroups(gpu, tmp_path):
    program = Path(__file__).with_name("eight_ranks.py")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    launch = [*programs.TORCHRUN[:-1], "--nproc-per-node=8", program]
    programs.run(*launch, enable=None, cwd=tmp_path, CUDA_VISIBLE_DEVICES=visible)


@pytest.mark.ranks(4)
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its flight recorder leaves links out")
def test_ddp_makes_its_link_before_the_first_step(group, gpu):
    with temporary(dist.new_group(backend="nccl")) as plain:
        model = DistributedDataParallel(torch.nn.Linear(256, 256).to(gpu), process_group=plain)
        fp8comm.ddp.enable(model)
        name, made = plain.group_name, links_of(plain)
    assert made == [f"{name}/node/0"]


@pytest.mark.ranks(4)
def test_aborting_a_plain_nccl_group_ends_a_wait_on_its_link(group, gpu):
    x, ended = torch.ones(8, 256, device=gpu), True
    with temporary(dist.new_group([0, 1], backend="nccl")) as pair:
        if pair is not None:
            fp8comm.reduce_scatter(x, sizes=[5, 3], group=pair)
            torch.cuda.synchronize()
        if group.rank() == 0:
            abort = threading.Timer(0.5, pair.abort)
            abort.start()
            fp8comm.reduce_scatter(x, sizes=[5, 3], group=pair)
            queued = torch.cuda.current_stream().record_event()
            abort.join()
            deadline = time.monotonic() + 20
            while not (ended := queued.query()) and time.monotonic() < deadline:
                time.sleep(0.01)
        dist.all_reduce(torch.ones(1), group=group)
        if group.rank() == 1:
            pair.abort()
    assert ended
