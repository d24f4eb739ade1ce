"""Units that mix plain matrices with tensor subclasses, which take their own gather hooks."""

import pytest
import torch
import torch.utils._pytree as pytree
from torch import nn
from torch.distributed.fsdp import fully_shard

import fp8comm
from fsdp_models import initialized, line
from fsdp_pair import BF16
from fsdp_reference import local
from reference import over_the_wire
from samples import assert_all_same, counted, fallbacks, noise

pytest.importorskip("torchao")

from torchao.quantization import to_nf4
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4


class Halved(torch.Tensor):
    """A trainable wrapper, like torchtitan's. Its hooks halve it, which shows that they ran."""

    @staticmethod
    def __new__(cls, inner):
        like = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **like)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return pytree.tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))

    def fsdp_pre_all_gather(self, mesh):
        return (self.inner.bfloat16() / 2,), None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        return None if out is not None else (outputs[0], outputs)


class Nf4Linear(nn.Linear):
    def forward(self, x):
        return linear_nf4(x, self.weight)


def block(kind, device, rounds):
    """If it `rounds`, the plain weights are what FP8 would make of them."""
    first = Nf4Linear if kind == "nf4" else nn.Linear
    layers = nn.Linear(128, 256, False), first(256, 256, False), nn.Linear(256, 128, False)
    model = initialized(nn.Sequential(*layers, nn.Tanh()))
    for layer in (model[0], model[2]) if rounds else ():
        layer.weight.data = over_the_wire(layer.weight.detach(), fp8comm.Recipe("block", "e2m5"))
    weight = model.to(device)[1].weight.detach()
    if kind == "nf4":
        model[1].weight = nn.Parameter(to_nf4(weight.bfloat16()), requires_grad=False)
    else:
        model[1].weight = nn.Parameter(Halved(weight))
    return model


def sharded(kind, group, device, rounds=False, **options):
    model = nn.Sequential(*(block(kind, device, rounds) for _ in range(2)))
    for unit in (*model, model):
        fully_shard(unit, mesh=line(group, device), mp_policy=BF16, **options)
    return model


def step(model, device, seed=0):
    model.zero_grad()
    output = model(noise(4, 128, seed=seed).to(device) / 64)
    output.float().square().sum().backward()
    return [output.detach(), *(local(p.grad) for p in model.parameters() if p.grad is not None)]


KINDS = pytest.mark.parametrize("kind", ["nf4", "wrapper"])


@pytest.mark.ranks(2)
@KINDS
@pytest.mark.parametrize("schedule", ["usual", "prefetch", "manual", "no reshard"])
def test_they_take_their_own_hooks_and_the_rest_is_rounded(group, device, kind, schedule):
    options = {"reshard_after_forward": schedule != "no reshard"}
    ours, stock = (sharded(kind, group, device, rounds, **options) for rounds in (False, True))
    fp8comm.fsdp.enable(ours, grads=None, include=["*"])
    if schedule == "prefetch":
        ours[0].set_modules_to_forward_prefetch([ours[1]])
    for seed in range(2):
        with fallbacks(group) as reasons:
            if schedule == "manual":
                ours[1].unshard(async_op=True)
            actual = step(ours, device, seed + group.rank())
        assert_all_same(actual, step(stock, device, seed + group.rank()))
        assert reasons == {"subclass": 2 if schedule == "no reshard" else 4}


@pytest.mark.ranks(2)
@KINDS
def test_the_bare_call_compresses_every_gradient(group, device, kind):
    ours, stock = sharded(kind, group, device), sharded(kind, group, device)
    fp8comm.fsdp.enable(ours)
    with counted(group) as added:
        actual = step(ours, device, group.rank())
    with fp8comm.exact(ours):
        exact = step(ours, device, group.rank())
    assert_all_same(exact, step(stock, device, group.rank()))
    for rounded, expected in zip(actual, exact, strict=True):
        assert 0 < (rounded - expected).norm() < 0.15 * expected.norm()
    assert added["wire_bytes"] < 0.52 * added["original_bytes"]


@pytest.mark.ranks(2)
def test_a_unit_of_subclasses_alone(group, device):
    def model():
        return fully_shard(
            block("wrapper", device, False)[1:2], mesh=line(group, device), mp_policy=BF16
        )

    ours, x = model(), noise(4, 256).to(device)
    fp8comm.fsdp.enable(ours, weights="block")
    with fallbacks(group) as reasons:
        actual = ours(x)
    assert_all_same([actual], [model()(x)])
    assert reasons == {"subclass": 1}


class Hooked(torch.Tensor):
    fsdp_pre_all_gather = Halved.fsdp_pre_all_gather
    fsdp_post_all_gather = Halved.fsdp_post_all_gather


@pytest.mark.ranks(2)
def test_a_weight_that_becomes_one_later_is_refused(group):
    mesh = line(group, "cpu")
    model = fully_shard(nn.Linear(128, 64, False), mesh=mesh)
    fp8comm.fsdp.enable(model)
    model.weight._local_tensor = model.weight._local_tensor.as_subclass(Hooked)
    with pytest.raises(TypeError, match="weight has become a Hooked; call enable again"):
        model(torch.ones(1, 128))
