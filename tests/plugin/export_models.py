"""Small models of transformers, and the checkpoints that they should give.

transformers is imported on demand, since that takes the ranks seconds.
"""

import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import oracle

# Three ranks cut every tile. The head has whole tiles, so only its role keeps it wide.
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 640,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ATTENTION = r"self_attn\.[qkvo]_proj"
# The type, its further settings, and a pattern for the checkpoint's weights that are in FP8.
MODELS = {
    "llama": ("llama", {"attention_bias": True}, r"_proj"),
    "tied": ("llama", {"tie_word_embeddings": True}, r"_proj"),
    # Its stack of three experts leaves the fourth rank an empty shard.
    "mixtral": ("mixtral", {"num_local_experts": 3}, rf"{ATTENTION}|experts\.\d\.w\d"),
    # Gate and up have whole tiles together, but not apart.
    "split tiles": (
        "qwen3_moe",
        {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 192},
        ATTENTION,
    ),
    # Its projections are fused in the model and in the checkpoint.
    "phi3": ("phi3", {}, r"_proj"),
    # transformers would take a scale for each 96 of these 192 rows.
    "partial tiles": ("llama", {"intermediate_size": 192}, ATTENTION),
    # The CPU's loader would decode its Conv1D, but the GPU's would take the codes for values.
    "gpt2": ("gpt2", {}, None),
    "subclassed linears": ("falcon", {}, None),
    "transposed experts": (
        "gpt_oss",
        {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 128},
        ATTENTION,
    ),
    # Its checkpoint has other names and fused weights, which the FP8 loader cannot split.
    "fused on disk": ("hrm_text", {"head_dim": 64}, None),
}


def build(name, dtype=torch.float32, **settings):
    """The same weights on every rank. Their tiles, and the rows within them, differ in scale."""
    import transformers

    kind, own, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | own | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            values = torch.randn(parameter.shape, generator=generator)
            rows = torch.rand(*parameter.shape[:-1], 1, generator=generator)
            parameter.copy_(values * rows / 16 if parameter.dim() > 1 else 1 + values / 8)
    return model.eval()


def quantized(state, pattern, pow2=False):
    """`state` with codes and scales for each weight whose module matches."""
    expected = dict(state)
    for name, tensor in state.items():
        if pattern and re.search(rf"(?:{pattern})\.weight$", name):
            expected[name], expected[f"{name}_scale_inv"] = oracle.quantize(
                tensor, "tile", pow2=pow2
            )
    assert not pattern or len(expected) > len(state)
    return expected


def checkpoint_of(model, name, pow2=False):
    """What save_pretrained writes for an unsharded model, with each file's tensor quantized."""
    with tempfile.TemporaryDirectory() as folder:
        # Otherwise only rank 0 would write.
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            model.save_pretrained(folder)
        state = load_file(Path(folder, "model.safetensors"))
        return quantized({key: t.clone() for key, t in state.items()}, MODELS[name][2], pow2)


def index_of(folder):
    return json.loads(Path(folder, "model.safetensors.index.json").read_text())


def read(folder):
    """The tensors that the index names, each from the file that it names."""
    places = index_of(folder)["weight_map"]
    files = {file: load_file(Path(folder, file)) for file in set(places.values())}
    return {name: files[file][name].clone() for name, file in places.items()}


def assert_same(actual, expected):
    """`actual` is a dict, or yields names and tensors."""
    pairs = list(actual.items() if isinstance(actual, dict) else actual)
    assert sorted(name for name, _ in pairs) == sorted(expected)
    assert not [name for name, t in pairs if oracle.differences(t, expected[name])]
    assert all(type(t) is torch.Tensor and t.is_contiguous() for _, t in pairs)
    assert not any(t.requires_grad for _, t in pairs)
