"""Every FSDPModule.set_* is honoured or refused by name, before and after fsdp.enable."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import fp8comm
from fp8comm.fsdp._setters import REFUSED
from fsdp_models import Net, grid, initialized, line
from fsdp_pair import FP32_REDUCE, traffic
from samples import all_gather_single, assert_same, reduce_scatter_single

enable = partial(fp8comm.fsdp.enable, include=["*"])
# Of four units: a gather in forward, another in backward but for the root, and a reduction.
GATHERS, REDUCTIONS = 4 + 3, 4
WHEN = pytest.mark.parametrize("when", ["before", "after"])
HONOURED, NEED_REPLICAS = {}, {}


@dataclass
class Step:
    grads: dict
    traffic: dict

    @property
    def collectives(self):
        return self.traffic["collectives"]


def sharded(mesh):
    model = initialized(Net(hidden=128, inner=128)).to(mesh.device_type)
    model.blocks[0].unused = nn.Parameter(torch.ones(4, 128, device=mesh.device_type))
    for unit in (model.embedding, *model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=FP32_REDUCE)
    return model


def units(model):
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def loss_of(model):
    device = next(model.parameters()).device
    return model(*(x.to(device) for x in model.batch(dist.get_rank())))


def step(model, then=lambda: None):
    before = traffic()
    loss_of(model).backward()
    then()
    grads = {n: p.grad.to_local().cpu() for n, p in model.named_parameters() if p.grad is not None}
    return Step(grads, traffic() - before)


class Trial:
    """Makes models with FP8 enabled, and the setter called before or after that."""

    def __init__(self, setter, mesh, when):
        self.setter, self.mesh, self.when = setter, mesh, when
        self.usual = step(self.model(lambda model: None))
        # An all-reduce among replicas is two collectives.
        self.reductions = REDUCTIONS * (3 if mesh.ndim == 2 else 1)
        assert self.usual.collectives == GATHERS + self.reductions

    def model(self, configure):
        model = sharded(self.mesh)
        for action in (configure, enable) if self.when == "before" else (enable, configure):
            action(model)
        return model

    def everywhere(self, *arguments):
        return self.model(lambda m: [getattr(u, self.setter)(*arguments) for u in units(m)])

    def on_root(self, *arguments):
        return self.model(lambda model: getattr(model, self.setter)(*arguments))

    def assert_usual(self, result, collectives=GATHERS + REDUCTIONS, change=lambda grad: grad):
        assert result.collectives == collectives
        assert result.grads.keys() == self.usual.grads.keys()
        for name, grad in result.grads.items():
            assert_same(grad, change(self.usual.grads[name]))


def honours(*setters, table=HONOURED):
    return lambda check: table.update(dict.fromkeys(setters, check))


def available(setters):
    reason = f"PyTorch {torch.__version__} has no such setter"
    return [
        pytest.param(name, marks=pytest.mark.skipif(not hasattr(FSDPModule, name), reason=reason))
        for name in setters
    ]


@honours("set_gradient_divide_factor", "set_reduce_scatter_divide_factor")
def _(trial):
    trial.assert_usual(step(trial.everywhere(3.0)), change=lambda mean: mean * 2 / 3)


@honours("set_force_sum_reduction_for_comms")
def _(trial):
    model = trial.everywhere(True)
    trial.assert_usual(step(model))
    model.zero_grad()
    for unit in units(model):
        unit.set_gradient_divide_factor(8.0)
    trial.assert_usual(step(model), change=lambda mean: mean / 4)


@honours("set_all_reduce_hook")
def _(trial):
    trial.assert_usual(step(trial.everywhere(torch.Tensor.neg_)), change=torch.neg)


@honours("set_reduce_scatter_unused_params")
def _(trial):
    result = step(trial.on_root(True))
    assert_same(result.grads.pop("blocks.0.unused"), torch.zeros(2, 128))
    trial.assert_usual(result)


@honours("set_requires_gradient_sync")
def _(trial):
    model = trial.on_root(False)
    first = step(model)
    assert (first.grads, first.collectives) == ({}, GATHERS)
    model.set_requires_gradient_sync(True)
    trial.assert_usual(step(model), change=lambda grad: 2 * grad)


@honours("set_reshard_after_forward")
def _(trial):
    trial.assert_usual(step(trial.on_root(False)), collectives=4 + REDUCTIONS)


@honours("set_reshard_after_backward")
def _(trial):
    model = trial.on_root(False)
    step(model)
    model.set_reshard_after_backward(True)
    for unit in units(model):
        unit.set_reshard_after_forward(False)
    trial.assert_usual(step(model), collectives=REDUCTIONS, change=lambda grad: 2 * grad)


@honours("set_unshard_in_backward")
def _(trial):
    model = trial.model(lambda model: model.embedding.set_unshard_in_backward(False))
    trial.assert_usual(step(model), collectives=GATHERS - 1 + REDUCTIONS)


@honours("set_modules_to_forward_prefetch")
def _(trial):
    model = trial.model(lambda model: model.set_modules_to_forward_prefetch(list(model.blocks)))
    before, seen = traffic(), []
    model.embedding.register_forward_hook(lambda *_: seen.append(traffic() - before))
    trial.assert_usual(step(model))
    assert seen[0]["collectives"] == 4


@honours("set_modules_to_backward_prefetch")
def _(trial):
    model = trial.model(lambda m: m.set_modules_to_backward_prefetch([*m.blocks, m.embedding]))
    before, seen = traffic(), []

    def watch(module, arguments, output):
        output.register_hook(lambda _: seen.append(traffic() - before))

    model.head.register_forward_hook(watch)
    trial.assert_usual(step(model))
    assert seen[0]["collectives"] == GATHERS


@honours("set_is_last_backward")
def _(trial):
    model = trial.on_root(False)
    loss_of(model).backward()
    model.set_is_last_backward(True)
    trial.assert_usual(step(model), change=lambda grad: 2 * grad)


@honours("set_manual_backward_finalization")
def _(trial):
    model = trial.on_root(True)
    trial.assert_usual(step(model, then=model.finalize_backward))


@honours("set_post_optim_event")
def _(trial):
    def configure(model):
        model.set_post_optim_event(torch.get_device_module(device).current_stream().record_event())

    device = trial.mesh.device_type
    trial.assert_usual(step(trial.model(configure)))


@honours("set_keep_unsharded_storage")
def _(trial):
    model, weights = trial.on_root(True), []
    model.blocks[0].up.register_forward_hook(lambda module, *_: weights.append(module.weight))
    trial.assert_usual(step(model))
    assert weights[0].untyped_storage().nbytes() == weights[0].nbytes


@honours("set_reduce_scatter_max_input_buffers")
def _(trial):
    trial.assert_usual(step(trial.on_root(3)))


@honours("set_unshard_in_current_stream")
def _(trial):
    trial.assert_usual(step(trial.on_root(True)))


@honours("set_reduce_scatter_input_fn")
def _(trial):
    def doubled(grads, shard_dims, world_size):
        rows = [torch._chunk_cat([grad.float()], 0, world_size) for grad in grads]
        return lambda buffer: buffer.copy_(2 * torch.cat(rows, 1).flatten())

    trial.assert_usual(step(trial.on_root(doubled)), change=lambda grad: 2 * grad)


@honours("set_separate_reduce_scatter_group")
def _(trial):
    group = trial.mesh.get_group()
    separate = init_device_mesh(trial.mesh.device_type, (2, 2)).get_group(1)
    before = fp8comm.stats(group)["collectives"]
    # The pool's ranks have made different numbers of groups, so they cannot name a local one alike.
    with mock.patch.object(dist, "new_group", return_value=separate):
        trial.assert_usual(step(trial.on_root(True)))
    assert fp8comm.stats(group)["collectives"] - before == GATHERS


@honours("set_requires_all_reduce", table=NEED_REPLICAS)
def _(trial):
    model = trial.on_root(False)
    first = step(model)
    model.set_requires_all_reduce(True)
    second = step(model)
    trial.assert_usual(second, GATHERS + trial.reductions, change=lambda grad: 2 * grad)
    assert (first.grads, first.collectives) == ({}, GATHERS + REDUCTIONS)


@honours("set_custom_all_reduce", table=NEED_REPLICAS)
def _(trial):
    def negated(tensor, group, op, async_op=False):
        dist.all_reduce(tensor.neg_(), op, group)

    def plain(tensor, group, op, async_op=False):
        dist.all_reduce(tensor, op, group)

    model = trial.everywhere(negated)
    result, trial.usual = step(model), step(trial.everywhere(plain))
    # Terms that cancel give +0 under either sign, and adding 0 turns -0 into that.
    result.grads.update({name: grad + 0 for name, grad in result.grads.items()})
    trial.assert_usual(result, change=lambda grad: -grad + 0)
    assert result.traffic["custom_all_reduce"] == 6
    for unit in units(model):
        unit.set_custom_all_reduce(None)
    assert step(model).collectives == GATHERS + trial.reductions


def test_every_setter_is_classified():
    setters = {name for name in dir(FSDPModule) if name.startswith("set_")}
    classified = [*HONOURED, *NEED_REPLICAS, *REFUSED]
    assert len(set(classified)) == len(classified)
    assert not setters - set(classified), "honour it and test that here, or refuse it"


@pytest.mark.ranks(4)
@WHEN
@pytest.mark.parametrize("setter", available(HONOURED))
def test_honoured(group, device, setter, when):
    HONOURED[setter](Trial(setter, grid(device, 2, 2)["inner"], when))


@pytest.mark.ranks(4)
@WHEN
@pytest.mark.parametrize("setter", available(NEED_REPLICAS))
def test_honoured_under_hsdp(group, device, setter, when):
    NEED_REPLICAS[setter](Trial(setter, grid(device, 2, 2), when))


class Counting:
    """A user's own collective."""

    def __init__(self, collective):
        self.collective, self.calls = collective, 0

    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        self.calls += 1
        self.collective(
            output_tensor, input_tensor, group=group, **({} if op is None else {"op": op})
        )


def call_refused(unit, setter):
    if setter == "set_symm_mem_for_comm":
        # Choosing its backend needs NCCL, and lasts for the whole process.
        with mock.patch("torch.distributed._symmetric_memory.set_backend"):
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_symm_mem_for_comm()
    else:
        getattr(unit, setter)(Counting(None) if "custom" in setter else True)


@pytest.mark.ranks(2)
@WHEN
@pytest.mark.parametrize("setter", available(REFUSED))
def test_refused(group, setter, when):
    for direction in REFUSED[setter]:
        model = sharded(line(group, "cpu"))
        options = {"weights": None, "grads": None, direction: "block"}
        refusal = pytest.raises(ValueError, match=f"{setter} cannot .* {direction}=None")
        if when == "before":
            call_refused(model.blocks[1], setter)
            with refusal:
                enable(model, **options)
            before = traffic()
            model.embedding.unshard()
            assert traffic() == before
        else:
            enable(model, **options)
            with refusal:
                call_refused(model.blocks[1], setter)
            assert step(model).collectives == (GATHERS if direction == "weights" else REDUCTIONS)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setter", ["set_custom_all_gather", "set_custom_reduce_scatter"])
def test_a_call_through_the_class_is_refused_in_the_step(group, setter):
    model = sharded(line(group, "cpu"))
    enable(model)
    getattr(FSDPModule, setter)(model.blocks[1], Counting(None))
    with pytest.raises(ValueError, match=f"{setter} cannot"):
        step(model)


@pytest.mark.ranks(2)
@WHEN
@pytest.mark.parametrize("direction", ["weights", "grads"])
def test_a_custom_collective_serves_the_direction_left_to_pytorch(group, direction, when):
    model = sharded(line(group, "cpu"))
    comm = Counting(all_gather_single if direction == "weights" else reduce_scatter_single)
    setter = "set_custom_all_gather" if direction == "weights" else "set_custom_reduce_scatter"
    if when == "after":
        enable(model)
        enable(model, **{direction: None})
    for unit in units(model):
        getattr(unit, setter)(comm)
    enable(model, **{direction: None})
    counts = (GATHERS, REDUCTIONS) if direction == "weights" else (REDUCTIONS, GATHERS)
    assert (step(model).collectives, comm.calls) == counts[::-1]


@pytest.mark.ranks(2)
def test_turning_the_process_groups_allocator_off_is_no_conflict(group):
    model = sharded(line(group, "cpu"))
    enable(model)
    model.set_allocate_memory_from_process_group_for_comm(enable=False)
    assert step(model).collectives == GATHERS + REDUCTIONS
