"""A Llama-style language model, by default over bytes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    depth: int
    vocabulary: int = 256

    @property
    def head_width(self) -> int:
        return self.width // self.heads


HEAD_WIDTH = 64


def of_width(width: int) -> Shape:
    """Four blocks of `13 * width**2` parameters each."""
    heads = width // HEAD_WIDTH
    return Shape(width=width, hidden=3 * width, heads=heads, kv_heads=heads, depth=4)


SMALL = of_width(256)


class Block(nn.Module):
    """Attention with rotary positions, up to `length` of them, and then a gated MLP."""

    turns: torch.Tensor

    def __init__(self, shape: Shape, length: int) -> None:
        super().__init__()
        width, kv_width = shape.width, shape.kv_heads * shape.head_width
        self.head_width = shape.head_width
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, kv_width, bias=False)
        self.value = nn.Linear(width, kv_width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, shape.hidden, bias=False)
        self.up = nn.Linear(width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, width, bias=False)

        speeds = 10_000 ** (-torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.arange(length)[:, None, None] * speeds
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), False)

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(-2).to(x.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            linear(normed).unflatten(-1, (-1, self.head_width))
            for linear in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            self._rotate(query).transpose(1, 2),
            self._rotate(key).transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
            enable_gqa=key.shape != query.shape,
        )
        x = x + self.out(attended.transpose(1, 2).flatten(-2))
        normed = self.mlp_norm(x)
        result: torch.Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


class Llama(nn.Module):
    """From tokens `[batch, length]` to the logits of those that follow them."""

    def __init__(self, shape: Shape, length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.Sequential(*(Block(shape, length) for _ in range(shape.depth)))
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return logits


def tokenize(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode()))
