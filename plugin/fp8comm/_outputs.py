"""The tensors that a collective writes to."""

from collections.abc import Sequence

import torch

from fp8comm._arguments import FP8


def empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In deterministic mode PyTorch fills it: with NaN, or every bit of a byte that has none."""
    if dtype.itemsize > 1 or dtype in FP8:
        return like.new_empty(shape, dtype=dtype)
    # That fill throws on packed FP4.
    return like.new_empty(shape, dtype=torch.uint8).view(dtype)


def check_writable(what: str, tensor: torch.Tensor) -> None:
    if tensor.is_contiguous():
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if any(length > 1 and stride == 0 for length, stride in steps):
        raise ValueError(
            f"{what} is expanded, so that its elements share memory and cannot be written in "
            "place; clone() it"
        )
