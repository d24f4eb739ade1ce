"""A parameter's entry in `optimizer.state`, and in a state dict. Both have torch's keys."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from fp8comm._arguments import check_plain, check_wide
from fp8comm._compat.dtensor import local_of, unwrapped_local
from fp8comm._compat.tracing import is_fake
from fp8comm.optim._moment_tensor import MomentTensor
from fp8comm.optim._moments import MAX_SQUARE, MOMENT, SQUARE, Moments, wide_dtype
from fp8comm.optim._shards import dense, is_wrapper, placed_as, placements

State = dict[str, Any]

STEP = "step"
_MOMENTS = (MOMENT, SQUARE, MAX_SQUARE)
# Beyond this, adding 1 to an fp32 changes nothing.
_MOST_FP32_STEPS = 2**24


def _zeros(parameter: torch.Tensor, amsgrad: bool) -> Moments:
    shard = unwrapped_local(parameter)
    what = f"a parameter of shape {list(parameter.shape)}"
    if not is_fake(shard):
        plain = torch.empty(0, device=shard.device) if is_wrapper(shard) else shard
        check_plain(f"AdamW: {what}", plain)
    check_wide(f"AdamW: the dtype of {what}", shard.dtype)
    return Moments(shard, amsgrad)


@torch.inference_mode(False)
def _state_of(parameter: torch.Tensor, moments: Moments, steps: int) -> State:
    dtype = torch.float32 if steps <= _MOST_FP32_STEPS else torch.float64
    keys = [key for key in _MOMENTS if key in moments.held]
    shown = {key: placed_as(parameter, MomentTensor(moments, key)) for key in keys}
    return {STEP: torch.tensor(steps, dtype=dtype, device="cpu"), **shown}


def initial(parameter: torch.Tensor, amsgrad: bool) -> State:
    return _state_of(parameter, _zeros(parameter, amsgrad), 0)


def moments_of(state: State) -> Moments | None:
    """None if an entry has been replaced. A step calls it for each parameter."""
    try:
        first, second = state[MOMENT], state[SQUARE]
        if type(first) is not MomentTensor:
            first, second = local_of(first), local_of(second)
        moments: Moments | None = first.whole
        if moments is None or moments is not second.whole:
            return None
        if first.key != MOMENT or second.key != SQUARE:
            return None
        if type(step := state[STEP]) is not torch.Tensor and not is_fake(step):
            return None
        if moments.has_max or MAX_SQUARE in state:
            largest = local_of(state[MAX_SQUARE])
            return moments if largest.whole is moments and largest.key == MAX_SQUARE else None
    except (AttributeError, KeyError):
        return None
    return moments


def adopt(what: str, parameter: torch.Tensor, state: State, amsgrad: bool) -> Moments:
    """Copies the entries that were assigned. Moments that were not stay, and so does their step."""
    own = {key: state[key] for key in (STEP, *_MOMENTS) if key in state}
    fresh = restored(what, parameter, own, amsgrad or MAX_SQUARE in state)
    moments: Moments = local_of(fresh[MOMENT]).whole
    for key in moments.held:
        old, new = local_of(state[key]), local_of(fresh[key])
        is_own = isinstance(old, MomentTensor) and old.whole is not None and old.key == key
        if is_own and (old.device, old.stride()) == (new.device, new.stride()):
            old.attach(moments)
            del fresh[key]
            if type(state[STEP]) is torch.Tensor:
                fresh.pop(STEP, None)
    state.update(fresh)
    return moments


def is_offloaded(parameter: torch.Tensor, state: State) -> bool:
    """Whether plain copies on another device stand in for the moments."""
    shards = {key: local_of(state[key]) for key in _MOMENTS if key in state}
    return all(
        isinstance(x, torch.Tensor)
        and not is_wrapper(x)
        and x.device != unwrapped_local(parameter).device
        and x.dtype == wide_dtype(key, parameter.shape)
        for key, x in shards.items()
    )


def _entry(what: str, given: Mapping[str, Any], key: str) -> Any:  # noqa: ANN401
    if key not in given:
        raise ValueError(f"{what} has no {key!r}; it has {list(given)}")
    return given[key]


def _describe(tensor: torch.Tensor) -> str:
    if placements(tensor) is None:
        return f"a plain tensor of shape {list(tensor.shape)}"
    return (
        f"a DTensor of shape {list(tensor.shape)}, placed as {placements(tensor)}, "
        f"with a shard of {list(unwrapped_local(tensor).shape)}"
    )


def _shard(what: str, given: Mapping[str, Any], key: str, parameter: torch.Tensor) -> torch.Tensor:
    value = _entry(what, given, key)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.itemsize == 1:
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(
            f"{what} has {kind} as {key!r}; it takes a tensor of 16-bit or wider floats"
        )
    found, wanted = ((t.shape, placements(t), unwrapped_local(t).shape) for t in (value, parameter))
    if found != wanted:
        hint = "; torch.distributed.checkpoint reshards" if value.shape == parameter.shape else ""
        raise ValueError(
            f"{what} has as {key!r} {_describe(value)}, "
            f"but the parameter is {_describe(parameter)}{hint}"
        )
    shard = unwrapped_local(value).detach()
    return dense(shard) if is_wrapper(shard) else shard


def _step(what: str, given: Mapping[str, Any]) -> int:
    step = _entry(what, given, STEP)
    if is_fake(step) and step.constant is None:
        return 0
    if isinstance(step, torch.Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and step >= 0 and float(step).is_integer()):
        raise ValueError(f"{what} has {step!r} as 'step'; it takes a whole number of at least 0")
    return int(step)


def restored(what: str, parameter: torch.Tensor, given: Mapping[str, Any], amsgrad: bool) -> State:
    """From this optimizer's state or torch.optim.AdamW's. It shares no memory with `given`."""
    moments, steps = _zeros(parameter, amsgrad), _step(what, given)
    first = _shard(what, given, MOMENT, parameter)
    for key, square in moments.held.items():
        if key != MOMENT:
            square.copy_(_shard(what, given, key, parameter))
    moments.set_first(first)
    state = _state_of(parameter, moments, steps)
    # A wrapper around the optimizer may keep entries of its own here.
    for key, value in given.items():
        if key == STEP or key in _MOMENTS:
            continue
        if isinstance(value, torch.Tensor):
            state[key] = value.detach().to(moments.device, copy=True)
        else:
            state[key] = copy.deepcopy(value)
    return state
