"""What the collectives must give, from every rank's input, in plain PyTorch on the CPU."""

import functools
import itertools

import torch
import torch.nn.functional as F

import oracle


def _values_of(name):
    steps = 2 ** int(name[-1])
    subnormals = [step / steps for step in range(steps)]
    normals = [(1 + i / steps) * 2**power for power, i in itertools.product(range(3), range(steps))]
    return torch.tensor(subnormals + normals, dtype=torch.float64)


def _nearest_values(x, recipe):
    """For the formats that PyTorch lacks, by a search of their values. `x` is finite."""
    values, width = _values_of(recipe.dtype), {"block": 128, "mx": 32}[recipe.scaling]
    groups = F.pad(x.detach().cpu().float(), (0, -x.shape[-1] % width)).unflatten(-1, (-1, width))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    multiplier = torch.full_like(amax, values[-1]) / amax
    if recipe.scaling == "mx":
        multiplier = 2 ** multiplier.double().log2().floor().float()
    distances = ((groups * multiplier).abs().double().unsqueeze(-1) - values).abs()
    # Of two that are equally near, the even code wins.
    codes = (distances + 1e-12 * (torch.arange(len(values)) % 2)).argmin(-1)
    decoded = values[codes].float().copysign(groups) * (torch.ones_like(amax) / multiplier)
    return decoded.flatten(-2)[..., : x.shape[-1]].contiguous()


def over_the_wire(x, recipe, dtype=torch.float32):
    if x.numel() == 0:
        return x.to(dtype)
    if isinstance(recipe.dtype, str):
        return _nearest_values(x, recipe).to(dtype)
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
