"""What export makes of a model that is not sharded, and what transformers makes of that."""

import copy
import json
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fp8comm
import oracle
from export_models import (
    MODELS,
    assert_same,
    build,
    checkpoint_of,
    index_of,
    quantized,
    read,
)
from fp8comm import export
from fp8comm.export._conversions import record
from samples import E4M3

transformers = pytest.importorskip("transformers")


def load(folder):
    """As without a GPU, where transformers decodes the weights."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
    assert not any(report.values())
    return model


def load_as_on_a_gpu(folder):
    """Its FP8 modules get their codes and scales on any device, but run only on a GPU."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return load(folder)


def fp8_names(pairs):
    return {name for name, tensor in pairs if tensor.dtype == E4M3}


def wide_in(folder):
    return index_of(folder)["metadata"]["wide"]


def listed_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"]["modules_to_not_convert"]


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


@pytest.mark.parametrize("name", MODELS)
def test_both_of_transformers_loaders_get_the_weights(name, device, tmp_path):
    model = build(name)
    expected, masters = checkpoint_of(model, name), copy.deepcopy(model.state_dict())
    export.save(model.to(device), tmp_path)
    assert_same(read(tmp_path), expected)

    decoded, kept = load(tmp_path).state_dict(), load_as_on_a_gpu(tmp_path).state_dict()
    assert decoded.keys() == masters.keys()
    for key, master in masters.items():
        if kept[key].dtype == E4M3:
            codes, scales = oracle.quantize(master, "tile")
            assert not oracle.differences(kept[key], codes)
            assert torch.equal(kept[f"{key}_scale_inv"], scales)
            assert torch.equal(decoded[key], oracle.round_trip(master, "tile"))
        else:
            assert torch.equal(kept[key], master)
            assert torch.equal(decoded[key], master)


def test_the_config(tmp_path):
    model = build("mixtral", torch.bfloat16, num_hidden_layers=1)
    model.generation_config.max_new_tokens = 7
    before = model.config.to_json_string(), torch.get_rng_state()
    export.save(model, tmp_path, exempt=["*.experts.down_proj", "*.o_proj.weight"])
    assert model.config.to_json_string() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["MixtralForCausalLM"], "bfloat16")
    in_layer = ["block_sparse_moe.experts", "block_sparse_moe.gate", "mlp.experts", "mlp.gate"]
    assert config["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [
            "lm_head",
            "model.embed_tokens",
            *(f"model.layers.0.{name}" for name in [*in_layer, "self_attn.o_proj"]),
        ],
    }
    # The loader converts a module of experts as a whole.
    assert wide_in(tmp_path)["model.layers.0.mlp.experts.gate_up_proj"] == "shared"
    loaded = load_as_on_a_gpu(tmp_path)
    assert {key.split(".")[-2] for key in fp8_names(loaded.state_dict().items())} == {
        "q_proj",
        "k_proj",
        "v_proj",
    }
    assert loaded.generation_config.max_new_tokens == 7


def test_it_warns_if_nothing_is_in_fp8(tmp_path, caplog):
    export.save(build("gpt2"), tmp_path)
    assert "no weight is in FP8; the reasons are: 3 embedding, 8 not_linear" in caplog.text
    assert "transformer.h.1.mlp.c_fc" in listed_in(tmp_path)


def test_each_save_follows_the_config_and_the_ties_as_they_are_then(tmp_path):
    model = build("tied")
    export.save(model, tmp_path)
    assert "lm_head.weight" not in read(tmp_path)
    model.config.bos_token_id = 5
    export.save(model, tmp_path)
    assert load(tmp_path).config.bos_token_id == 5

    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    export.save(model, tmp_path)
    loaded = load(tmp_path)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_a_loaded_export_can_be_exported_again(tmp_path):
    export.save(build("mixtral"), tmp_path)
    again = export.tensors(load(tmp_path))
    assert fp8_names(again) == fp8_names(read(tmp_path).items())
    with pytest.raises(ValueError, match="already quantized"):
        export.tensors(load_as_on_a_gpu(tmp_path))


def test_wrappers_and_swapped_layers_leave_no_trace():
    float8 = pytest.importorskip("torchao.float8")
    model = build("mixtral")
    expected = checkpoint_of(model, "mixtral", pow2=True)
    layers = model.model.layers
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    float8.convert_to_float8_training(layers[0], config=config)
    layers[0] = checkpoint_wrapper(layers[0])
    layers[1] = torch.compile(checkpoint_wrapper(layers[1]))
    assert_same(export.tensors(torch.compile(model), fp8comm.Recipe("tile", pow2=True)), expected)


class Mixture(nn.Module):
    """Its router has whole tiles, and is as large as each of its experts."""

    def __init__(self):
        super().__init__()
        self.choose = nn.Linear(128, 128)
        self.mlps = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(128))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts = 2
        self.w1 = nn.Parameter(torch.randn(2, 256, 128))


def test_a_model_of_plain_pytorch(device, tmp_path):
    torch.manual_seed(0)
    model = named(
        table=nn.Embedding(384, 128),
        moe=Mixture(),
        stack=Stack(),
        odd=nn.Linear(128, 200),
        wider=nn.Linear(128, 256).double(),
        first=nn.Linear(128, 256),
        second=nn.Linear(128, 256),
        norm=nn.BatchNorm1d(4),
        head=nn.Linear(128, 384),
    )
    model.second.weight = model.first.weight
    model.moe.mlps[5].weight.data[3, 7] = torch.inf
    expected = quantized(model.state_dict(), r"mlps\.\d+")
    expected["stack.w1"], expected["stack.w1_scale_inv"] = oracle.quantize(
        model.stack.w1.detach(), "tile"
    )
    assert_same(export.tensors(model.to(device)), expected)
    export.save(model, tmp_path)
    assert_same(read(tmp_path), expected)
    assert wide_in(tmp_path) == {
        "table.weight": "embedding",
        "moe.choose.weight": "router",
        "odd.weight": "partial_tiles",
        "wider.weight": "dtype",
        "first.weight": "tied",
        "second.weight": "tied",
        "head.weight": "embedding",
    }


def test_small_and_pinned_weights(tmp_path):
    model = named(
        attention=named(query=nn.Linear(2048, 2048), key=nn.Linear(128, 128)),
        adapter=named(up=nn.Linear(128, 128)),
        pinned=nn.Linear(512, 512),
    ).bfloat16()
    model.pinned.float()
    export.save(model, tmp_path)
    assert wide_in(tmp_path) == {"adapter.up.weight": "small", "pinned.weight": "pinned"}


def test_what_an_entry_of_the_list_also_matches_stays_wide(tmp_path):
    model = named(
        out=nn.Linear(128, 128), out_2=nn.Linear(128, 128), draft=named(out=nn.Linear(128, 128))
    )
    export.save(model, tmp_path, exempt=["out.weight"])
    assert listed_in(tmp_path) == ["draft.out", "out"]
    assert fp8_names(read(tmp_path).items()) == {"out_2.weight"}


@pytest.mark.parametrize(
    ("convert", "keeps_tiles"),
    [
        (lambda a, b: torch.cat([a[0:], b]), False),
        (lambda a, b: torch.cat([a, b]).transpose(1, 2), True),
        (lambda a, b: torch.cat([a, b], 1).chunk(4, 1)[1], True),
        (lambda a, b: torch.stack([a, b], 2).flatten(1, 2), False),
        (lambda a, b: torch.cat([a, b]).transpose(0, 1), False),
    ],
    ids=["sliced", "transposed", "joined and split", "interleaved", "transposed across the stack"],
)
def test_a_recorded_conversion(convert, keeps_tiles):
    torch.manual_seed(0)
    state = {name: torch.randn(64, 256, 128) for name in "ab"} | {"c": torch.randn(3)}
    shapes = {name: tensor.shape for name, tensor in state.items()}
    joined, renamed = record(shapes, lambda s: {"ab": convert(s["a"], s["b"]), "d": s["c"]})
    assert_same(joined.apply(state), {"ab": convert(state["a"], state["b"])})
    assert_same(renamed.apply(state), {"d": state["c"]})
    assert joined.keeps_tiles() == keeps_tiles


@pytest.mark.parametrize(
    "recipe",
    ["block", "auto", fp8comm.Recipe("tile", "e5m2"), fp8comm.Recipe("tile", stochastic=True)],
)
def test_other_recipes_are_refused_at_the_call(recipe):
    with pytest.raises(ValueError, match=r"export\.tensors: recipe is .* it takes 'tile'"):
        export.tensors(nn.Linear(128, 128), recipe)


def test_other_bad_arguments_write_nothing(tmp_path):
    def refused(kind, message, model, **arguments):
        with pytest.raises(kind, match=rf"export\.save: {message}"):
            export.save(model, **{"folder": tmp_path / "new"} | arguments)
        assert not list(tmp_path.iterdir())

    linear = nn.Linear(128, 128)
    refused(TypeError, "model is a OrderedDict", linear.state_dict())
    refused(TypeError, "folder is None", linear, folder=None)
    refused(ValueError, "folder is empty", linear, folder="")
    refused(TypeError, "recipe is None", linear, recipe=None)
    refused(TypeError, "exempt is the string", linear, exempt="weight")
    refused(ValueError, "exempt has 'head', which matches no parameter", linear, exempt=["head"])
    refused(ValueError, "weight is on meta", nn.Linear(128, 128, device="meta"))
    refused(ValueError, "model, a ReLU, has an empty", nn.ReLU())

    model = build("llama")
    model.model.norm = nn.RMSNorm(64)
    refused(ValueError, r"model.norm.weight has shape \[64\], but the model's config", model)
    # As in a stage of a pipeline.
    model.model.norm = None
    refused(ValueError, "model lacks 1 of the tensors .* such as model.norm.weight", model)
    assert len(fp8_names(export.tensors(model))) == 14


def test_adapters_must_be_merged():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="merge_and_unload"):
        export.tensors(model)
    assert len(fp8_names(export.tensors(model.merge_and_unload()))) == 14


def test_squeezed_experts_keep_a_side_of_one_tile():
    """transformers 5.17 splits a stack so."""

    def split(state):
        return {str(i): part.squeeze() for i, part in enumerate(state["stack"].chunk(2))}

    (conversion,) = record({"stack": torch.Size([2, 384, 128])}, split)
    assert conversion.keeps_tiles()
    grids = conversion.apply({"stack": torch.arange(6).view(2, 3, 1)})
    assert grids["1"].tolist() == [[3], [4], [5]]
