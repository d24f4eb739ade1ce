import operator
from collections.abc import Sequence
from typing import Any, overload

import torch

from fp8comm import _C
from fp8comm._arguments import check_tensor
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define
from fp8comm._ops.outputs import empty
from fp8comm._recipe import name_of, native, recipe_named
from fp8comm._scaled_tensor import ScaledTensor, allocate, check_parts, wrap

Tensors = Sequence[torch.Tensor]


def _joined_shape(items: Tensors, dim: int) -> list[int]:
    """The extension compares the other lengths, when the graph runs."""
    shape = list(items[0].shape)
    for i, item in enumerate(items):
        if not -item.dim() <= dim < item.dim():
            raise ValueError(f"cat: dim is {dim}, but item {i} has {item.dim()} dimensions")
    shape[dim] = sum(item.shape[dim] for item in items)
    return shape


def _cat_plain(items: tuple[torch.Tensor, ...], dim: int) -> torch.Tensor:
    return _C.cat(items, dim, lambda i: check_tensor(f"cat: item {i}", items[i]))


def _scaled_kernel(data: Tensors, scales: Tensors, recipes: list[str], dim: int) -> Tensors:
    handles = [native(recipe_named(recipe)) for recipe in recipes]
    return _C.cat_scaled(list(zip(data, scales, handles, strict=True)), dim)


def _scaled_fake(data: Tensors, scales: Tensors, recipes: list[str], dim: int) -> Tensors:
    output = allocate(data[0], _joined_shape(data, dim), recipe_named(recipes[0]))
    return output.data, output.scale


_CAT = define(
    "cat(Tensor[] tensors, int dim) -> Tensor",
    lambda tensors, dim: _cat_plain(tuple(tensors), dim),
    lambda tensors, dim: empty(tensors[0], _joined_shape(tensors, dim), tensors[0].dtype),
)
_CAT_SCALED = define(
    "cat_scaled(Tensor[] data, Tensor[] scales, str[] recipes, int dim) -> (Tensor, Tensor)",
    _scaled_kernel,
    _scaled_fake,
)


def _cat_scaled(items: tuple[Any, ...], dim: int) -> ScaledTensor:
    for i, item in enumerate(items):
        if not isinstance(item, ScaledTensor):
            raise TypeError(
                f"cat: item {i} is a {type(item).__name__} and item 0 a ScaledTensor; "
                "it takes one kind, so quantize or dequantize first"
            )
        check_parts("cat", item)
    if is_traced():
        data, scale = _CAT_SCALED(
            [item.data for item in items],
            [item.scale for item in items],
            [name_of(item.recipe) for item in items],
            dim,
        )
    else:
        data, scale = _C.cat_scaled([(x._data, x._scale, native(x._recipe)) for x in items], dim)
    return wrap(data, scale, items[0].recipe)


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
    if not is_traced():
        return _cat_plain(items, dim)
    for i, item in enumerate(items):
        check_tensor(f"cat: item {i}", item)
    joined: torch.Tensor = _CAT(items, dim)
    return joined
