"""A parameter's state: as the kernel takes it, and as it is saved."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from fp8comm._arguments import check_tensor, check_wide
from fp8comm._quantize import quantize
from fp8comm._recipe import Recipe
from fp8comm._scaled_tensor import ScaledTensor
from fp8comm.optim._shards import local, placements, zeros

State = dict[str, Any]

# Distributed checkpoint restores only the keys that the live state has, so these are torch's.
STEP, MOMENT, SQUARE, MAX_SQUARE = "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
SCALE = "exp_avg_scale"
_OWN = (STEP, MOMENT, SQUARE, MAX_SQUARE, SCALE)

_RECIPE = Recipe("block", pow2=True)
_BLOCK = 128


def _squares(amsgrad: bool) -> tuple[str, ...]:
    return (SQUARE, MAX_SQUARE) if amsgrad else (SQUARE,)


def initial(parameter: torch.Tensor, amsgrad: bool) -> State:
    shard = local(parameter)
    what = f"a parameter of shape {list(parameter.shape)}"
    check_tensor(f"AdamW: {what}", shard.detach())
    check_wide(f"AdamW: the dtype of {what}", shard.dtype)
    state: State = {STEP: 0}
    if parameter.dim() < 2:
        state[MOMENT] = shard.new_zeros(shard.numel(), dtype=torch.bfloat16)
    else:
        state[MOMENT] = shard.new_zeros(shard.numel(), dtype=_RECIPE.dtype)
        state[SCALE] = shard.new_zeros(-(-shard.numel() // _BLOCK), dtype=torch.float32)
    return state | {key: zeros(parameter, torch.float32) for key in _squares(amsgrad)}


def _laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """torch.optim.AdamW's fused step pairs the elements of the two in the order of memory."""
    if local(parameter).is_contiguous():
        return tensor
    result = torch.zeros_like(parameter, dtype=tensor.dtype)
    local(result).copy_(local(tensor))
    return result


def saved(parameter: torch.Tensor, state: State) -> State:
    values = state[MOMENT]
    if SCALE in state:
        values = ScaledTensor(values, state[SCALE], _RECIPE).dequantize()
    # FSDP1, whose parameters are all vectors, demands one dtype of both moments.
    moment = zeros(parameter, torch.bfloat16 if SCALE in state else torch.float32)
    local(moment).view(-1).copy_(values)
    result = {key: value for key, value in state.items() if key != SCALE} | {
        STEP: torch.tensor(state[STEP], dtype=torch.float32, device="cpu"),
        MOMENT: moment,
    }
    for key in (MOMENT, *_squares(MAX_SQUARE in state)):
        result[key] = _laid_out_as(parameter, result[key])
    return result


def _entry(what: str, given: Mapping[str, Any], key: str) -> Any:  # noqa: ANN401
    if key not in given:
        raise ValueError(f"{what} has no {key!r}; it has {list(given)}")
    return given[key]


def _describe(tensor: torch.Tensor) -> str:
    if placements(tensor) is None:
        return f"a plain tensor of shape {list(tensor.shape)}"
    return (
        f"a DTensor of shape {list(tensor.shape)}, placed as {placements(tensor)}, "
        f"with a shard of {list(local(tensor).shape)}"
    )


def _shard(what: str, given: Mapping[str, Any], key: str, parameter: torch.Tensor) -> torch.Tensor:
    value = _entry(what, given, key)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.itemsize == 1:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(
            f"{what} has {kind} as {key!r}; it takes a tensor of 16-bit or wider floats"
        )
    found, wanted = ((t.shape, placements(t), local(t).shape) for t in (value, parameter))
    if found != wanted:
        hint = "; torch.distributed.checkpoint reshards" if value.shape == parameter.shape else ""
        raise ValueError(
            f"{what} has as {key!r} {_describe(value)}, "
            f"but the parameter is {_describe(parameter)}{hint}"
        )
    return local(value).detach()


def _step(what: str, given: Mapping[str, Any]) -> int:
    step = _entry(what, given, STEP)
    if isinstance(step, torch.Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and step >= 0 and float(step).is_integer()):
        raise ValueError(f"{what} has {step!r} as 'step'; it takes a whole number of at least 0")
    return int(step)


def restored(what: str, parameter: torch.Tensor, given: Mapping[str, Any], amsgrad: bool) -> State:
    """From saved(), or from torch.optim.AdamW. It shares no memory with `given`."""
    state = initial(parameter, amsgrad)
    state[STEP] = _step(what, given)
    moment = _shard(what, given, MOMENT, parameter).reshape(-1)
    if SCALE in state:
        scaled = quantize(moment.to(state[MOMENT].device).float(), _RECIPE)
        state[MOMENT], state[SCALE] = scaled.data, scaled.scale
    else:
        state[MOMENT].copy_(moment)
    for key in _squares(amsgrad):
        local(state[key]).copy_(_shard(what, given, key, parameter))
    # A wrapper around the optimizer may keep entries of its own here.
    for key, value in given.items():
        if key in _OWN:
            continue
        if isinstance(value, torch.Tensor):
            state[key] = value.detach().to(state[MOMENT].device, copy=True)
        else:
            state[key] = copy.deepcopy(value)
    return state
