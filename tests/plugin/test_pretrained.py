"""The bare call on real models. perf/fsdp/pretrained_kl.py has more models and recipes."""

import pytest

pytest.importorskip("transformers")

import huggingface_hub

import pretrained_kl
from fsdp_models import line


@pytest.fixture(params=["gpt2", "smollm2"])
def model(request):
    chosen = pretrained_kl.MODELS[request.param]
    files = ["*.json", "merges.txt", "model.safetensors"]
    try:
        huggingface_hub.snapshot_download(chosen.source, allow_patterns=files)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"needs {chosen.source} from huggingface.co")
    return chosen


@pytest.mark.ranks(2)
def test_predictions_hardly_move(group, model):
    [kl] = pretrained_kl.divergences(model, ["auto"], line(group, "cpu")).values()
    # Weights that were not rounded at all would give 0.
    assert 1e-4 < kl.mean <= pretrained_kl.MOST_KL
