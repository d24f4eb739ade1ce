"""Under "auto", a message that is too small to pay on its links travels wide."""

import re
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm import _topology
from fp8comm._topology import Gpu, least_saving_among
from fsdp_models import grid
from logs import logged
from samples import counted, fallbacks

H100, B200, L40S, RTX_PRO = (9, 0), (10, 0), (8, 9), (12, 0)


def cluster(nodes, gpus_a_node, capability):
    return [Gpu(n // gpus_a_node, n, capability) for n in range(nodes * gpus_a_node)]


@pytest.mark.parametrize(
    ("gpus", "megabytes"),
    [
        (cluster(1, 2, H100), [25, 120]),
        (cluster(1, 8, B200), [25, 120]),
        (cluster(1, 8, RTX_PRO), [1, 1]),
        ([Gpu(0, 1, H100), Gpu(0, 2, L40S)], [1, 1]),
        (cluster(16, 8, H100), [1, 1]),
        (cluster(128, 8, H100), [1, 1536]),
        (cluster(128, 1, H100), [1, 32]),
        ([Gpu(0, 1, H100), Gpu(0, 1, H100)], [0, 0]),
    ],
)
def test_the_manuals_table(gpus, megabytes):
    assert [least_saving_among(gpus, kind) / 10**6 for kind in (False, True)] == megabytes


@pytest.mark.ranks(2)
def test_ranks_learn_each_others_gpus(group, gpu):
    own = torch.device(gpu, torch.cuda.current_device())
    first, second = _topology._gpus_of(group, own)
    assert (first.identity == second.identity) == (torch.cuda.device_count() == 1)
    assert (first, second)[group.rank()].capability == torch.cuda.get_device_capability()


def step_with(least_saving, group, model, **recipes):
    """Whether a step was quantized, and its fallbacks."""
    with mock.patch.object(_topology, "least_saving", return_value=least_saving):
        fp8comm.enable(model, **recipes)
        with counted(group) as added, fallbacks(group) as reasons:
            model(torch.ones(1, 256)).sum().backward()
    return added["wire_bytes"] < added["original_bytes"], reasons


def two_matrices():
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2)))


@pytest.mark.ranks(2)
def test_each_bucket_must_pay(group):
    def wrapped(bucket_cap_mb):
        return DistributedDataParallel(
            two_matrices(), process_group=group, bucket_cap_mb=bucket_cap_mb
        )

    # A rank sends 512 KiB in fp32, and 132 KiB in FP8.
    assert step_with(370 << 10, group, wrapped(1)) == (True, {})
    assert step_with(390 << 10, group, wrapped(1)) == (False, {"no_gain": 2})
    assert step_with(370 << 10, group, wrapped(0.25)) == (False, {"no_gain": 2})
    assert step_with(1 << 30, group, wrapped(1), grads="block") == (True, {})


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("mesh", "collectives"), [((1, 4), 2), ((4, 1), 1)], ids=["fsdp", "hsdp"])
def test_each_unit_must_pay(group, mesh, collectives):
    def outcome(least_saving, **recipes):
        model = fully_shard(two_matrices(), mesh=grid("cpu", *mesh))
        compresses, reasons = step_with(least_saving, None, model, **recipes)
        return compresses, reasons.get("no_gain", 0)

    assert outcome(200 << 10) == (True, 0)
    assert outcome(600 << 10) == (False, 2 * collectives)
    assert outcome(1 << 30, weights="block", grads="block") == (True, 0)


@pytest.mark.ranks(2)
def test_a_dry_run_learns_the_real_gpus(group):
    h100 = SimpleNamespace(uuid=uuid.UUID(int=group.rank()), major=9, minor=0)
    with (
        mock.patch.object(_topology, "runs_on_nccl", return_value=True),
        mock.patch.object(_topology, "_least_savings", {}),
        mock.patch.object(_topology, "least_saving_among") as among,
        mock.patch.object(torch.cuda, "get_device_properties", return_value=h100),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        _topology.least_saving(group, torch.device("cpu"))
    assert [gpu[1:] for gpu in among.call_args.args[0]] == [(0, H100), (1, H100)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("bucket_cap_mb", "pays"), [(1, True), (0.25, False)])
def test_the_log_knows_the_buckets_of_replicate(group, bucket_cap_mb, pays):
    model = replicate(two_matrices(), process_group=group, bucket_cap_mb=bucket_cap_mb)
    with logged() as messages:
        compresses, _ = step_with(370 << 10, group, model)
    assert compresses == pays
    if group.rank() == 0:
        assert ("nothing will be compressed" not in messages[0]) == pays


@pytest.mark.ranks(4)
def test_only_what_is_reduced_in_fp8_gets_links(group):
    mesh = grid("cpu", 2, 2)

    def linked(least_saving, trains=True, **recipes):
        model = fully_shard(two_matrices().requires_grad_(trains), mesh=mesh)
        with (
            mock.patch.object(_topology, "least_saving", return_value=least_saving),
            mock.patch.object(_topology, "connect_links") as connect,
        ):
            fp8comm.enable(model, **recipes)
        return [call.args[0] for call in connect.call_args_list]

    assert linked(0) == linked(1 << 30, grads="block") == mesh.get_all_groups()
    assert linked(1 << 30) == linked(0, trains=False) == []


@pytest.mark.ranks(4)
def test_named_recipes_do_not_ask_what_pays(group):
    model = fully_shard(two_matrices(), mesh=grid("cpu", 2, 2))
    with mock.patch.object(_topology, "least_saving", return_value=0) as asked:
        fp8comm.enable(model, weights="block", grads="fp4")
        assert asked.call_count == 0
        fp8comm.enable(model, grads=None)
        assert [call.args[0] for call in asked.call_args_list] == [grid("cpu", 2, 2).get_group(1)]


def headline_with(least_saving, model):
    """Rank 0's, on every rank."""
    with mock.patch.object(_topology, "least_saving", return_value=least_saving), logged() as log:
        fp8comm.enable(model)
    shared = [log[0].splitlines()[0] if log else None]
    dist.broadcast_object_list(shared, 0)
    return shared[0]


@pytest.mark.ranks(4)
def test_the_log_says_which_buckets_would_pay(group):
    def headline(least_saving, **options):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
        return headline_with(least_saving, DistributedDataParallel(model, **options))

    # A rank would save 75 MB, in three buckets of DDP's default size.
    told = headline(30_000_000)
    assert "nothing will be compressed, since buckets of 25 MB are too small to pay" in told
    needed = int(re.search(r"bucket_cap_mb=(\d+) or more", told)[1])
    assert "saved" in headline(30_000_000, bucket_cap_mb=needed)
    assert "too small" in headline(30_000_000, bucket_cap_mb=needed - 1)
    assert 'even in one bucket; grads="block"' in headline(120_000_000)


@pytest.mark.ranks(4)
def test_the_log_says_that_units_are_too_small(group):
    told = headline_with(1 << 30, fully_shard(two_matrices(), mesh=grid("cpu", 2, 2)))
    assert re.search('nothing will be compressed, since .* too small to pay .* "block"', told)


@pytest.mark.ranks(2, backends=["gloo"])
def test_ddp_gets_no_hook_where_nothing_pays(group):
    model = DistributedDataParallel(two_matrices(), process_group=group)
    batch = torch.randn(4, next(model.parameters()).shape[1])

    def two_micro_batches():
        model.zero_grad()
        with counted(group) as added, fallbacks(group) as reasons:
            with model.no_sync():
                model(batch).sum().backward()
            model(batch).sum().backward()
        return added["wire_bytes"] < added["original_bytes"], dict(reasons)

    def enable_on_fast_links():
        with mock.patch.object(_topology, "least_saving", return_value=1 << 30):
            fp8comm.enable(model)

    for _ in range(2):
        enable_on_fast_links()
        assert two_micro_batches() == (False, {"no_gain": 2})
    assert model._comm_hooks == []
    fp8comm.enable(model, grads="block")
    assert two_micro_batches() == (True, {})
    enable_on_fast_links()
    assert two_micro_batches() == (False, {"no_gain": 2})
