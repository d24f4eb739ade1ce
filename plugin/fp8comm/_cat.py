import operator
from collections.abc import Sequence
from typing import Any, overload

import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor
from fp8comm._scaled_tensor import ScaledTensor, strided_parts


def _cat_scaled(items: tuple[Any, ...], dim: int) -> ScaledTensor:
    for i, item in enumerate(items):
        if not isinstance(item, ScaledTensor):
            raise TypeError(
                f"cat: item {i} is a {type(item).__name__} and item 0 a ScaledTensor; "
                "it takes one kind, so quantize or dequantize first"
            )
    data, scale = _C.cat_scaled([strided_parts("cat", item) for item in items], dim)
    return ScaledTensor(data, scale, items[0].recipe)


@overload
def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor: ...
@overload
def cat(tensors: Sequence[ScaledTensor], dim: int = 0) -> ScaledTensor: ...
def cat(
    tensors: Sequence[torch.Tensor] | Sequence[ScaledTensor], dim: int = 0
) -> torch.Tensor | ScaledTensor:
    """Joins tensors of one dtype, or ScaledTensors of one recipe, into a new contiguous one.

    It is one launch on the current stream, whatever their number and strides. ScaledTensors keep
    their values. Where their scale groups cannot line up, a ValueError says what would work.
    """
    if not isinstance(tensors, Sequence):
        raise TypeError(f"cat: tensors is a {type(tensors).__name__}; it takes a list or a tuple")
    items: tuple[Any, ...] = tuple(tensors)
    if not items:
        raise ValueError("cat: tensors is empty; it takes at least one")
    try:
        dim = operator.index(dim)
    except TypeError:
        raise TypeError(f"cat: dim is {dim!r}; it takes an int") from None
    if abs(dim) >= 2**31:
        raise ValueError(f"cat: dim is {dim}, and no tensor has so many dimensions")
    if isinstance(items[0], ScaledTensor):
        return _cat_scaled(items, dim)
    return _C.cat(items, dim, lambda i: check_tensor(f"cat: item {i}", items[i]))
