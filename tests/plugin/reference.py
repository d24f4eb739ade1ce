"""What the collectives must give, from every rank's input, in plain PyTorch on the CPU."""

import functools

import torch

import oracle


def over_the_wire(x, recipe, dtype=torch.float32):
    if x.numel() == 0:
        return x.to(dtype)
    codes, scale = oracle.quantize(x, recipe.scaling, recipe.dtype, recipe.pow2)
    return oracle.dequantize(codes, scale, recipe.scaling, dtype)


def _add(terms):
    return functools.reduce(torch.add, terms)


def _partial_sum(slices, ranks, holder, recipe):
    return [slices[r].float() if r == holder else over_the_wire(slices[r], recipe) for r in ranks]


def slice_sum(slices, owner, recipe, ranks_per_node=None):
    """The fp32 sum that `owner` makes of one slice, of which each rank has given its own."""
    width = ranks_per_node or len(slices)
    terms = []
    for first in range(0, len(slices), width):
        node = range(first, first + width)
        parts = _partial_sum(slices, node, first + owner % width, recipe)
        terms += parts if owner in node else [over_the_wire(_add(parts), recipe)]
    return _add(terms)


def plain_reduction(inputs, op):
    """Of FP8 tensors without scales."""
    dtype, values = inputs[0].dtype, [x.float() for x in inputs]
    combine = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    result = functools.reduce(combine, values) / (len(values) if op == "avg" else 1)
    limit = torch.finfo(dtype).max
    return torch.where(result.isfinite(), result.clamp(-limit, limit), result).to(dtype)
