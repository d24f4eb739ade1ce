"""The loss benchmark's language model over bytes.

Unlike the examples' Llama it normalizes queries and keys, which keeps runs close to each other, and
it has few and large matmuls, with nothing between them that torch.compile cannot fuse.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 256


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    heads: int
    depth: int
    length: int


def _norm(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, (x.shape[-1],), eps=1e-5)


def _linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=std)
    return linear


class Block(nn.Module):
    """Attention with rotary positions, and then a gated MLP."""

    cos: torch.Tensor
    sin: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, residual_std = shape.width, 0.02 / (2 * shape.depth) ** 0.5
        self.heads = shape.heads
        self.query_key_value = _linear(width, 3 * width)
        self.out = _linear(width, width, residual_std)
        self.gate_up = _linear(width, 2 * shape.hidden)
        self.down = _linear(shape.hidden, width, residual_std)

        pairs = width // shape.heads // 2
        speeds = 10_000 ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(shape.length)[:, None, None] * speeds
        self.register_buffer("cos", angles.cos(), False)
        self.register_buffer("sin", angles.sin(), False)

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1).to(x.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.query_key_value(_norm(x)).unflatten(-1, (3 * self.heads, -1)).chunk(3, -2)
        )
        attended = F.scaled_dot_product_attention(
            self._rotate(_norm(query)).transpose(1, 2),
            self._rotate(_norm(key)).transpose(1, 2),
            value.transpose(1, 2),
            is_causal=True,
        )
        x = x + self.out(attended.transpose(1, 2).flatten(-2))
        gate, up = self.gate_up(_norm(x)).chunk(2, -1)
        result: torch.Tensor = x + self.down(F.silu(gate) * up)
        return result


class ByteModel(nn.Module):
    """From rows of `length + 1` bytes to the mean loss of predicting all but the first, in nats."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, shape.width)
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.depth)))
        self.head = _linear(shape.width, VOCABULARY)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.head(_norm(self.blocks(self.embedding(rows[:, :-1].long()))))
        return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].long().flatten())
