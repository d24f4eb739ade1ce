"""A sharded model exports what the whole one would, on every rank."""

import copy
import weakref
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import fp8comm
from export_models import assert_same, build, checkpoint_of, index_of, quantized, read
from fp8comm import export
from fp8comm.export import _tensors
from fsdp_models import Block, grid, initialized, line
from samples import E4M3, counted, fallbacks

needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")


def shard(model, mesh, **options):
    blocks = (m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "2Block")))
    for block in list(blocks):
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def chain(count, width=128):
    return initialized(nn.Sequential(*(nn.Linear(width, width) for _ in range(count))))


def expected_of(model, pattern=r"\d", pow2=False):
    return quantized(copy.deepcopy(model.state_dict()), pattern, pow2)


@needs_transformers
@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", ["tied", "mixtral", "phi3", "gpt2"])
def test_fsdp(group, device, name, tmp_path):
    model = build(name, torch.bfloat16)
    expected = checkpoint_of(model, name)
    shard(model.to(device), line(group, device))
    found = list(export.tensors(model))
    export.save(model, tmp_path)
    assert_same(found, expected)
    # Every rank may read it as soon as save returns.
    assert_same(read(tmp_path), expected)


@needs_transformers
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_transformers_loads_the_weights_that_training_used(group, device, name, tmp_path):
    import transformers

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = shard(build(name).to(device), line(group, device), mp_policy=policy)
    fp8comm.fsdp.enable(model, weights="tile")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tokens = torch.arange(3, 19, device=device)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()

    # The export must find the masters behind these.
    for unit in (model, *model.model.layers):
        unit.unshard()
    used = {key: p.detach().cpu().clone() for key, p in model.named_parameters()}
    export.save(model, tmp_path)
    model(tokens, labels=tokens).loss.backward()

    with mock.patch("torch.cuda.is_available", return_value=False):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert type(loaded).__name__ == loaded.config.architectures[0]
    assert sum(tensor.dtype == E4M3 for tensor in read(tmp_path).values()) >= 14
    # transformers 5.17 ignores `dtype` for a wide tensor that it renames, as it does this router.
    assert_same(loaded.bfloat16().state_dict(), used)


@needs_transformers
@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["hsdp", "replicas alone", "within experts", "ep and fsdp"])
def test_experts_on_other_meshes(group, device, layout, tmp_path):
    model = build("mixtral", num_local_experts=4)
    expected = checkpoint_of(model, "mixtral")
    model.to(device)
    mesh, options = line(group, device), {}
    if layout == "within experts":
        options = {"shard_placement_fn": lambda p: Shard(1 if p.dim() == 3 else 0)}
    elif layout == "ep and fsdp":
        both = grid(device, 2, 2)
        for experts in (layer.mlp.experts for layer in model.model.layers):
            for key, p in experts.named_parameters():
                setattr(experts, key, nn.Parameter(distribute_tensor(p, both["inner"], [Shard(0)])))
            fully_shard(experts, mesh=both["outer"])
    else:
        mesh = grid(device, 2, 2) if layout == "hsdp" else grid(device, 4, 1)
    shard(model, mesh, **options)
    found = list(export.tensors(model))
    export.save(model, tmp_path)
    assert_same(found, expected)
    assert_same(read(tmp_path), expected)
    # One rank has written it, once.
    assert {*index_of(tmp_path)["weight_map"].values()} == {
        "model-00001-of-00001.fp8-1.safetensors"
    }


@pytest.mark.ranks(4)
@pytest.mark.parametrize("with_fsdp", [False, True], ids=["alone", "with fsdp"])
@pytest.mark.parametrize("inner", [512, 384, 201], ids=["whole tiles", "cut tiles", "uneven"])
def test_tensor_parallelism(group, device, inner, with_fsdp):
    model = initialized(Block(128, inner))
    expected = expected_of(model, None if inner == 201 else "up|down", pow2=True)
    mesh = grid(device, 2, 2)
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model.to(device), mesh["inner"], styles)
    if with_fsdp:
        fully_shard(model, mesh=mesh["outer"])
    with fallbacks(mesh.get_group("outer")) as wide:
        found = list(export.tensors(model, fp8comm.Recipe("tile", pow2=True)))
    assert_same(found, expected)
    assert wide.get("cut_tiles", 0) == (2 if with_fsdp and inner == 384 else 0)


@pytest.mark.ranks(3, backends=["fp8", "gloo"])
@pytest.mark.parametrize("dim", [0, 1])
def test_tiles_that_are_zero_or_not_finite(group, dim):
    # Three ranks cut its tiles along either dimension.
    model = initialized(nn.Sequential(nn.Linear(256, 512, bias=False)))
    weight = model[0].weight.detach()
    weight[:128, :128] = 0
    weight[200, 0], weight[300, 200], weight[400, 255] = -torch.nan, -torch.inf, 3e38
    expected = expected_of(model)
    model[0].weight = nn.Parameter(distribute_tensor(weight, line(group, "cpu"), [Shard(dim)]))
    assert_same(export.tensors(model), expected)
    assert expected["0.weight_scale_inv"].isnan().sum() == 2


@pytest.mark.ranks(2)
def test_offloaded_shards_under_compress(group, device):
    model = chain(2)
    expected = expected_of(model)
    offload = CPUOffloadPolicy(pin_memory=False)
    fully_shard(model, mesh=line(group, device), offload_policy=offload)
    with fp8comm.compress(collectives=["all_gather", "all_reduce"], min_bytes=0):
        found = list(export.tensors(model))
    assert_same(found, expected)
    assert {tensor.device.type for _, tensor in found} == {device}


@pytest.mark.ranks(2)
def test_weights_travel_in_fp8_and_many_to_a_collective(group, device):
    def traffic(count):
        model = fully_shard(chain(count, 256).bfloat16().to(device), mesh=line(group, device))
        with counted(group) as sent, fallbacks(group) as wide:
            list(export.tensors(model))
        return sent, wide

    (few, _), (many, wide) = traffic(2), traffic(12)
    assert many["collectives"] == few["collectives"] <= 3
    assert many["original_bytes"] >= 12 * 256 * 256
    assert many["wire_bytes"] < 0.52 * many["original_bytes"]
    assert wide == {"vector": 12}


@pytest.mark.ranks(2)
def test_only_a_batch_is_in_memory(group, device):
    model = fully_shard(chain(12).to(device), mesh=line(group, device))
    seen, alive, gathered = [], [], []
    with mock.patch.object(_tensors, "BATCH_BYTES", 3 * (128 * 128 + 4 * 128)):
        for _, tensor in export.tensors(model):
            if tensor.dtype == E4M3:
                seen.append(weakref.ref(tensor.untyped_storage()))
                alive.append(sum(ref() is not None for ref in seen))
                gathered.append(fp8comm.stats(group)["wire_bytes"])
    assert len(seen) == 12
    assert max(alive) == 1
    assert len(set(gathered)) == 4


@pytest.mark.ranks(2)
def test_placements_that_it_cannot_undo_are_refused(group, device):
    model = chain(1).to(device)
    local = model[0].weight.detach()
    for placement in (Partial(), _StridedShard(0, split_factor=2)):
        model[0].weight = nn.Parameter(DTensor.from_local(local, line(group, device), [placement]))
        with pytest.raises(NotImplementedError, match=r"0\.weight has the placements"):
            export.tensors(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("where", ["pathlib.Path.mkdir", "safetensors.torch.save_file"])
def test_when_the_writer_fails_every_rank_raises(group, device, where, tmp_path):
    model = chain(4)
    expected = expected_of(model)
    fully_shard(model.to(device), mesh=line(group, device))
    export.save(model, tmp_path)
    dist.barrier(group)
    kind, message = (OSError, "") if group.rank() == 0 else (RuntimeError, "rank 0, .*OSError: ")
    with (
        mock.patch.object(_tensors, "BATCH_BYTES", 1),
        mock.patch("fp8comm.export._folder.FILE_BYTES", 1),
        mock.patch(where, side_effect=OSError("the disk is full")),
        pytest.raises(kind, match=f"{message}the disk is full"),
    ):
        export.save(model, tmp_path, exempt=["0.*"])
    assert_same(read(tmp_path), expected)
    # The group still works.
    assert_same(export.tensors(model), expected)


@pytest.mark.ranks(2)
def test_under_ddp_one_rank_can_save_alone(group, tmp_path):
    model = chain(2)
    expected = expected_of(model)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    if group.rank() == 1:
        export.save(wrapped, tmp_path)
    dist.barrier(group)
    assert_same(read(tmp_path), expected)
