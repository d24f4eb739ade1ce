"""fp8comm.enable, which finds the kinds of data parallelism in a model."""

import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

import fp8comm
import wrappings
from clients import local
from fsdp_models import HIDDEN, Bag, Block, grid, initialized, line
from logs import logged
from samples import assert_all_same, counted, noise
from wrappings import changed, ddp, fsdp, hsdp, mixed, replicated, step

OPTIONS = [{}, {"grads": "row", "exempt": ["blocks.1.*"]}]


def assert_as_enabled(wrap, twin, twins_enable, group, device, options):
    model, expected = wrap(group, device), twin(group, device)
    fp8comm.enable(model, **options)
    twins_enable(expected, **options)
    with counted(None) as added:
        actual = step(model, group, device)
    assert_all_same(actual, step(expected, group, device))
    assert added["wire_bytes"] < 0.7 * added["original_bytes"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [*OPTIONS, {"weights": "tile", "include": ["head.*"]}])
def test_fsdp(group, device, options):
    assert_as_enabled(fsdp, fsdp, fp8comm.fsdp.enable, group, device, options)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [hsdp, wrappings.fsdp_replicated])
def test_hsdp_and_the_replicate_of_fsdp2(group, device, wrap):
    assert_as_enabled(wrap, wrap, fp8comm.fsdp.enable, group, device, {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [ddp, replicated])
@pytest.mark.parametrize("options", OPTIONS)
def test_ddp_and_replicate(group, device, wrap, options):
    assert_as_enabled(wrap, ddp, fp8comm.ddp.enable, group, device, options)


@pytest.mark.ranks(2)
def test_a_parameter_that_was_assigned_after_sharding_and_then_frozen(group):
    """As transformers loads a model, and peft then freezes it."""

    def assign_and_enable(freeze_first):
        model = Bag((64, 128), (128, 128))
        initialized(model).bag.w0.requires_grad_(not freeze_first)
        fully_shard(model, mesh=line(group, "cpu"))
        model.bag.w0 = nn.Parameter(model.bag.w0.detach().clone(), requires_grad=False)
        with logged() as messages:
            fp8comm.enable(model)
        return messages

    messages = assign_and_enable(freeze_first=False)
    assert messages == assign_and_enable(freeze_first=True)
    assert group.rank() or "(table): bag.w0" in messages[0]


@pytest.mark.ranks(2)
def test_each_kind_in_one_model_takes_the_patterns_that_match_it(group, device):
    model, exact = mixed(group, device), step(mixed(group, device), group, device)
    fp8comm.enable(model, weights=None, exempt=["head.*", "blocks.0.*"])
    rounded = changed(model, step(model, group, device), exact)
    assert rounded == {"embedding.weight", "blocks.1.up.weight", "blocks.1.down.weight"}


@pytest.mark.ranks(2)
def test_a_refusal_of_one_kind_changes_no_other(group):
    sharded, hooked = fsdp(group), ddp(group)
    hooked.register_comm_hook(group, allreduce_hook)
    with pytest.raises(ValueError, match="has the communication hook allreduce_hook"):
        fp8comm.enable([sharded, hooked])
    assert_all_same(step(sharded, group), step(fsdp(group), group))


def pipeline_step(enable):
    """Two ranks shard each stage, and hold two of the four."""
    mesh = grid("cpu", 2, 2)
    position, stages = mesh["outer"].get_local_rank(), []
    for index in (position, position + 2):
        part = nn.Sequential()
        part.add_module(f"block{index}", initialized(Block()))
        fully_shard(part, mesh=mesh["inner"])
        x = torch.empty(2, HIDDEN, requires_grad=True)
        stages.append(
            PipelineStage(part, index, 4, torch.device("cpu"), x, x, group=mesh.get_group("outer"))
        )
    enable(stages)
    schedule = ScheduleLoopedBFS(stages, 2, loss_fn=nn.functional.mse_loss)
    x = noise(4, HIDDEN, dtype=torch.float32, seed=mesh["inner"].get_local_rank())
    if position == 0:
        schedule.step(x)
    else:
        schedule.step(target=x)
    return {n: local(p.grad) for stage in stages for n, p in stage.submod.named_parameters()}


@pytest.mark.ranks(4)
def test_pipeline_stages(group):
    options = {"weights": None, "exempt": ["block3.*"]}
    exact = pipeline_step(lambda stages: None)
    with logged() as messages:
        of_stages = pipeline_step(lambda stages: fp8comm.enable(stages, **options))
    of_modules = pipeline_step(lambda stages: fp8comm.enable([s.submod for s in stages], **options))
    assert_all_same(of_stages.values(), of_modules.values())
    rounded = {name for name in exact if not exact[name].equal(of_stages[name])}
    assert rounded == {n for n in exact if exact[n].dim() == 2 and not n.startswith("block3")}
    assert group.rank() or "'block3.*', which matches no parameter on rank 0" in messages[0]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [fsdp, ddp, replicated])
def test_a_pattern_that_no_rank_could_match(group, wrap):
    for model in (wrap(group), [wrap(group)]):
        with pytest.raises(ValueError, match=r"^enable: exempt has 'haed\.\*', which matches no"):
            fp8comm.enable(model, exempt=["head.*", "haed.*"])


@pytest.mark.ranks(2)
def test_fsdp1_is_told_what_works(group):
    model = FullyShardedDataParallel(wrappings.network(), group, device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match=r"FSDP1.*fully_shard.*fp8comm\.compress"):
        fp8comm.enable(model)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Linear(2, 2), {}, ValueError, "a Linear, has no parameters under fully_shard"),
        ([], {}, ValueError, "a list, has no parameters under"),
        ("net", {}, TypeError, "model is a str"),
        ([nn.Linear(2, 2), None], {}, TypeError, r"model\[1\] is a NoneType"),
        ([], {"weights": "blok"}, ValueError, "weights: .*'blok'"),
        ([], {"weights": fp8comm.Recipe(stochastic=True)}, ValueError, "weights is stochastic"),
        ([], {"exempt": "head.*"}, TypeError, r"exempt is 'head\.\*'; it takes a list"),
        ([], {"include": [1]}, TypeError, r"include is \[1\]"),
    ],
)
def test_bad_arguments(model, options, error, message):
    with pytest.raises(error, match=f"^enable: .*{message}"):
        fp8comm.enable(model, **options)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["comm_ctx", "mesh_info", "_auto_reshard_after_forward"])
def test_a_missing_private_name_of_fsdp2_names_the_supported_versions(group, name):
    model = fully_shard(nn.Linear(8, 8), mesh=line(group, "cpu"))
    state = model._get_fsdp_state()
    delattr(state if hasattr(state, name) else state._fsdp_param_group, name)
    with pytest.raises(NotImplementedError, match=rf"has no \w+\.{name}; .* PyTorch 2.11 to"):
        fp8comm.enable(model)


def test_a_missing_private_module_of_fsdp2_names_the_supported_versions():
    gone = {"torch.distributed.fsdp._fully_shard._fsdp_common": None}
    with mock.patch.dict(sys.modules, gone), pytest.raises(NotImplementedError, match=r"2\.11 to"):
        fp8comm._compat.fsdp.versions.check_hooks_run_eagerly()
