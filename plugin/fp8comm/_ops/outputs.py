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


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    # PyTorch cannot copy every one-byte dtype.
    is_byte_float = tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point
    return tensor.view(torch.uint8) if is_byte_float else tensor


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    _copyable(tensor).copy_(_copyable(values))
    return tensor


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return empty(tensor, tensor.shape, tensor.dtype)


def check_writable(what: str, tensor: torch.Tensor) -> None:
    if tensor.is_contiguous():
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if any(length > 1 and stride == 0 for length, stride in steps):
        raise ValueError(
            f"{what} is expanded, so that its elements share memory and cannot be written in "
            "place; clone() it"
        )
