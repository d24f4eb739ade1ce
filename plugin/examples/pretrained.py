"""A Hugging Face causal language model, from the hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn


class ModelError(Exception):
    pass


@contextmanager
def _loading(source: str) -> Iterator[None]:
    path = Path(source)
    if (path.exists() or path.is_absolute()) and not (path / "config.json").is_file():
        raise ModelError(f"{source} is not a model's folder, with a config.json in it")
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModelError(f"--model needs `pip install {error.name}`") from None
    # The errors of transformers share no base class.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{source} cannot be loaded as a causal language model: {reason}"
        ) from None


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated layers that a Hugging Face model says must stay whole, the inner ones first."""
    kinds = getattr(model, "_no_split_modules", None) or ()
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return [layer for layers in lists for layer in layers if type(layer).__name__ in kinds][::-1]


class Pretrained(nn.Module):
    """From tokens `[batch, length]` to the logits of those that follow them."""

    def __init__(self, source: str, length: int) -> None:
        super().__init__()
        with _loading(source):
            from transformers import AutoModelForCausalLM

            self.model = AutoModelForCausalLM.from_pretrained(source).float().train()
        longest = getattr(self.model.config, "max_position_embeddings", length)
        if length > longest:
            raise ModelError(f"--length is {length}; {source} takes at most {longest}")

    @property
    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(input_ids=tokens, use_cache=False).logits
        return logits


def tokenize(source: str, text: str) -> torch.Tensor:
    with _loading(source):
        from transformers import AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(source)(text, verbose=False).input_ids
    # Some versions make up an empty tokenizer where its files are missing.
    if text.strip() and not tokens:
        raise ModelError(f"{source} has no tokenizer, or one that knows none of the text")
    return torch.tensor(tokens)
