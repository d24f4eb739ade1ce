"""Sources of weights, which yield one named tensor at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

Weights = Iterator[tuple[str, torch.Tensor]]


class CheckpointError(Exception):
    pass


def synthetic() -> Weights:
    """Gaussian matrices of a small transformer, the same in every process."""
    width = 1024
    shapes = {
        "embedding": (8191, width),
        "attention.qkv": (3 * width, width),
        "attention.out": (width, width),
        "mlp.up": (4 * width, width),
        "mlp.down": (width, 4 * width),
    }
    generator = torch.Generator().manual_seed(0)
    for name, shape in shapes.items():
        yield name, torch.randn(shape, generator=generator).mul_(0.02)


def _download(model: str) -> list[str]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return [hf_hub_download(model, "model.safetensors")]
    except EntryNotFoundError:
        index = json.loads(Path(hf_hub_download(model, "model.safetensors.index.json")).read_text())
        return [hf_hub_download(model, name) for name in sorted(set(index["weight_map"].values()))]


def locate(source: str) -> list[str]:
    """The safetensors files behind a path, or behind a Hugging Face model's name."""
    if Path(source).is_file():
        return [source]
    if source.endswith(".safetensors") or Path(source).exists():
        raise CheckpointError(f"{source} is not a file")
    try:
        return _download(source)
    except ImportError as error:
        raise CheckpointError(f"a model's name needs `pip install {error.name}`") from None
    # The hub's errors share no base class.
    except Exception as error:
        raise CheckpointError(
            f"{source} is not a file, and fetching it from Hugging Face failed: {error}"
        ) from None


def read(files: list[str]) -> Weights:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise CheckpointError("reading a checkpoint needs `pip install safetensors`") from None

    for file in files:
        try:
            with safe_open(file, framework="pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118  # It is no dict, and cannot be iterated.
                    yield name, tensors.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file} cannot be read as safetensors: {error}") from None
