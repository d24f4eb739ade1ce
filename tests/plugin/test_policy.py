"""Which parameters the bare call leaves exact. The oracle is stock FSDP2 or DDP on a twin."""

import contextlib
import dataclasses
import importlib.util
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import fp8comm
from fp8comm.fsdp import enable
from fsdp_models import Net, grid, initialized, line
from fsdp_pair import BF16, FP32, FP32_REDUCE
from fsdp_reference import local
from logs import logged
from samples import E4M3, SCALINGS, assert_same, fallbacks, noise

NEEDS_OVERRIDE = pytest.mark.skipif(
    not hasattr(FP32, "param_dtype_override_fn"), reason="this PyTorch has one dtype for a unit"
)


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


def shard(model, mesh, policy=FP32, units=()):
    model.to(mesh.device_type)
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def unsharded(model):
    """Every weight, as the modules see it."""
    units = [module for module in model.modules() if hasattr(module, "unshard")]
    for unit in units:
        unit.unshard()
    weights = {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    for unit in units:
        unit.reshard()
    return weights


def differing(ours, theirs):
    return {n for n in theirs if not torch.equal(*(x[n].view(torch.uint8) for x in (ours, theirs)))}


def rounded_by(model, group, **arguments):
    """The names of the weights that enable changes, and the count of the others by reason."""
    stock = unsharded(model)
    enable(model, **arguments)
    with fallbacks(group) as reasons:
        ours = unsharded(model)
    return differing(ours, stock), reasons


def gradients(model):
    return {name: local(p.grad).cpu() for name, p in model.named_parameters()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", ["auto", *SCALINGS])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_embeddings_and_heads(group, device, weights, tied):
    model = shard(initialized(Net(1, tied=tied)), line(group, device), BF16)
    rounded, reasons = rounded_by(model, group, weights=weights)
    assert rounded == {"blocks.0.up.weight", "blocks.0.down.weight"}
    assert reasons == {"embedding": 2 - tied, "vector": 3}


@pytest.mark.ranks(2)
def test_include_overrides_the_structure_and_exempt_overrides_include(group):
    model = shard(initialized(Net(1)), line(group, "cpu"), BF16)
    rounded, reasons = rounded_by(model, group, include=["head.*", "*.up.*"], exempt=["*.up.w*"])
    assert rounded == {"head.weight", "blocks.0.down.weight"}
    assert reasons == {"embedding": 1, "exempt": 1, "vector": 3}


@pytest.mark.ranks(2)
def test_a_later_call_on_a_part_remembers_the_whole(group):
    model = initialized(Net(1))
    shard(model, line(group, "cpu"), BF16, units=[model.head])
    enable(model, weights=None)
    assert rounded_by(model.head, group, weights="tile") == (set(), {"embedding": 1})


class LastStage(nn.Module):
    """It has a head, but no embedding whose size would give that away."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 100, bias=False)
        self.inner = nn.Linear(64, 64, bias=False)


class NamesItsHead(LastStage):
    def get_output_embeddings(self):
        return self.out


class KnowsItsVocabulary(LastStage):
    def __init__(self):
        super().__init__()
        self.vocab_size = 100

    def get_output_embeddings(self):
        return self.head_of_another_stage

    def get_classifier(self, task):
        raise AssertionError("it is not timm's")

    def get_base_model(self):
        raise AssertionError("it is not peft's")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [NamesItsHead, KnowsItsVocabulary])
def test_a_head_without_an_embedding(group, kind):
    model = shard(initialized(kind()), line(group, "cpu"))
    assert rounded_by(model, group) == ({"inner.weight"}, {"embedding": 1})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("widths", "rounded"),
    [
        ((32, 512, 32, 20000), {"0.weight", "1.weight"}),
        ((32, 20000), set()),
        # These end with a hidden layer.
        ((20000, 32, 20000), {"0.weight", "1.weight"}),
        ((32, 4096), {"0.weight"}),
    ],
)
def test_a_stage_that_declares_no_vocabulary(group, widths, rounded):
    layers = (nn.Linear(*sides, bias=False) for sides in itertools.pairwise(widths))
    model = shard(initialized(nn.Sequential(*layers)), line(group, "cpu"))
    assert rounded_by(model, group)[0] == rounded


@pytest.mark.ranks(2)
def test_a_vocabulary_as_wide_as_the_hidden_layers(group):
    layers = nn.Sequential(nn.Embedding(64, 64), *(nn.Linear(64, 64, bias=False) for _ in range(3)))
    model = shard(initialized(layers), line(group, "cpu"))
    assert rounded_by(model, group) == ({"1.weight", "2.weight"}, {"embedding": 2})


class Experts(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.num_experts = 4
        self.up = frozen(noise(4, 32, 64).to(dtype))
        if dtype is E4M3:
            self.scales = frozen(noise(4, 32, 64, dtype=torch.float32))


def with_tables():
    model = nn.Module()
    model.mask = frozen(torch.full((128, 128), -math.inf).triu(1))
    model.masks = frozen(torch.full((4, 32, 32), -math.inf).triu(1))
    model.ids = frozen(torch.arange(1024.0).view(8, 128))
    # As transformers stores an FP8 checkpoint.
    model.fp8 = nn.Linear(128, 128, bias=False)
    model.fp8.weight = frozen(noise(128, 128).to(E4M3))
    model.fp8.weight_scale_inv = frozen(noise(8, 8, dtype=torch.float32))
    model.fp8_experts = Experts(E4M3)
    # As bitsandbytes packs one.
    model.packed = nn.Linear(128, 128, bias=False)
    model.packed.weight = frozen(noise(4096, 1, dtype=torch.float32))
    model.linear = initialized(nn.Linear(128, 64, bias=False)).requires_grad_(False)
    model.convolution = initialized(nn.Conv1d(8, 16, 32, bias=False)).requires_grad_(False)
    model.experts = Experts()
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", ["auto", *SCALINGS])
def test_frozen_tables_beside_frozen_operands(group, device, weights):
    rounded, reasons = rounded_by(shard(with_tables(), line(group, device)), group, weights=weights)
    assert rounded == {"linear.weight", "convolution.weight", "experts.up"}
    assert reasons == {"table": 6, "dtype": 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weights", ["tensor", "tile"])
@needs("bitsandbytes")
def test_bitsandbytes_with_bf16_storage(group, device, weights):
    import bitsandbytes

    torch.manual_seed(0)
    options = {"quant_type": "nf4", "quant_storage": torch.bfloat16}
    base = bitsandbytes.nn.Linear4bit(128, 128, False, torch.bfloat16, **options).to(device)
    model = nn.Sequential(base, nn.Linear(128, 8, bias=False, dtype=torch.bfloat16))
    seen = []
    base.register_forward_hook(lambda _, __, output: seen.append(output))
    # Not stock FSDP2, whose copy on CUDA changes the packed words that read as a bf16 NaN.
    base(noise(4, 128).to(device))
    enable(shard(model, line(group, device)), weights=weights)
    model(noise(4, 128).to(device)).sum().backward()
    assert base.weight.shape == (4096, 1)
    assert_same(*seen)


@pytest.mark.ranks(2)
def test_the_smallest_and_their_equals(group):
    """Either of the two middle ones would fit under 1%, but both do not."""
    sizes = {"router": 2, "first": 6, "second": 6, "large": 1000}
    layers = nn.ModuleDict({name: nn.Linear(128, n, bias=False) for name, n in sizes.items()})
    model = nn.Sequential(initialized(layers))
    rounded, reasons = rounded_by(shard(model, line(group, "cpu")), group)
    assert rounded == {"0.first.weight", "0.second.weight", "0.large.weight"}
    assert reasons == {"small": 1}


class Cast(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).tanh()


def layers():
    return initialized(nn.Sequential(*(Cast(128, n, bias=False) for n in (128, 128, 64))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["unit", pytest.param("parameter", marks=NEEDS_OVERRIDE)])
def test_fp32_within_a_bf16_model(group, device, how):
    mesh, results = line(group, device), []
    for enabled in (False, True):
        model, policy = layers().to(device), FP32_REDUCE
        if how == "unit":
            fully_shard(model[2], mesh=mesh)
        else:
            kept = lambda p: torch.float32 if len(p) == 64 else None  # noqa: E731
            policy = dataclasses.replace(policy, param_dtype_override_fn=kept)
        shard(model, mesh, policy)
        if enabled:
            rounded, reasons = rounded_by(model, group)
            enable(model, weights=None)
        model(noise(4, 128, seed=group.rank()).to(device)).sum().backward()
        results.append(gradients(model))
    assert (rounded, reasons) == ({"0.weight", "1.weight"}, {"pinned": 1})
    assert differing(*results) == rounded


@pytest.mark.ranks(2)
def test_ddp_follows_the_same_policy(group, device):
    results = []
    for grads in (None, "auto"):
        model = layers().to(device)
        model[:2].bfloat16()
        wrapper = DistributedDataParallel(model, process_group=group)
        fp8comm.ddp.enable(wrapper, grads=grads)
        with fallbacks(group) as reasons:
            wrapper(noise(4, 128, seed=group.rank()).to(device)).sum().backward()
        results.append(gradients(model))
    assert (differing(*results), reasons) == ({"0.weight", "1.weight"}, {"pinned": 1})


@pytest.mark.ranks(2)
def test_compress_follows_the_same_rule(group, device):
    """With its scale, one value would take more bytes in FP8."""
    metric = torch.tensor([1 + 2**-10 * group.rank()], device=device)
    with fallbacks(group) as reasons, fp8comm.compress(group=group, min_bytes=0):
        dist.all_reduce(metric, group=group)
    assert (metric.item(), reasons) == (2 + 2**-10, {"no_gain": 1})


@pytest.mark.ranks(4)
@pytest.mark.parametrize("recipe", ["auto", None])
def test_compress_never_rounds_what_is_exempt(group, device, recipe):
    """Under HSDP. Without a recipe, its all-reduce is PyTorch's own call."""
    everything = ("all_reduce", "reduce_scatter", "all_gather")
    results = []
    for block in (contextlib.nullcontext(), fp8comm.compress(collectives=everything, min_bytes=0)):
        model = shard(layers(), grid(device, 2, 2))
        enable(model, weights=recipe, grads=recipe, exempt=["1.weight"])
        with block:
            model(noise(4, 128, seed=group.rank()).to(device)).sum().backward()
        results.append(gradients(model))
    assert "1.weight" not in differing(*results)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("grads", ["auto", None])
def test_compress_covers_the_all_reduce_of_other_units(group, grads):
    model = shard(layers(), grid("cpu", 2, 2))
    enable(model, grads=grads)
    before = fp8comm.stats()["collectives"]
    with fallbacks(None) as reasons, fp8comm.compress(min_bytes=0):
        model(noise(4, 128)).sum().backward()
    # A gather, a reduce-scatter, and the two halves of an all-reduce.
    assert (fp8comm.stats()["collectives"] - before, reasons) == (4, {})


@pytest.mark.ranks(2)
def test_ddp_without_a_recipe_shields_what_is_exempt(group):
    ours, stock = (DistributedDataParallel(layers(), process_group=group) for _ in range(2))
    fp8comm.ddp.enable(ours, grads=None, exempt=["1.weight"])
    x = noise(4, 128, seed=group.rank())
    stock(x).sum().backward()
    with fp8comm.compress(group=group, min_bytes=0):
        ours(x).sum().backward()
    assert "module.1.weight" not in differing(gradients(ours), gradients(stock))


@pytest.mark.ranks(1)
def test_one_rank_is_exact_unless_a_recipe_is_named(group, device):
    model = shard(layers(), line(group, device))
    assert rounded_by(model, group)[0] == set()
    assert len(rounded_by(model, group, weights="block")[0]) == 3


@pytest.mark.ranks(3)
def test_the_meta_device_decides_alike(group):
    texts = []
    for device in ("cpu", "meta"):
        model = nn.ModuleList([with_tables(), Net(1)]).to(device)
        fully_shard(root := nn.Sequential(model), mesh=line(group, "cpu"))
        with logged() as messages:
            enable(root)
        texts.append(messages)
    assert texts[0] == texts[1]
    assert all("(table)" in text and "(embedding)" in text for text in texts[0])


@pytest.mark.ranks(2)
@needs("peft")
def test_patterns_match_the_names_from_before_peft(group):
    import peft

    config = peft.LoraConfig(target_modules=["up"], r=16, init_lora_weights=False)
    model = peft.get_peft_model(initialized(Net(2)), config)
    shard(model, line(group, "cpu"), MixedPrecisionPolicy(torch.bfloat16))
    exempt = ["head.*", "blocks.0.up.weight", "base_model.model.blocks.0.down.*", "*.lora_*"]
    rounded, _ = rounded_by(model, group, exempt=exempt)
    block = "base_model.model.blocks.1"
    assert rounded == {f"{block}.up.base_layer.weight", f"{block}.down.weight"}
