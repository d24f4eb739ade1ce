"""A parameter group's options."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

# The saved state's format. It lies in each group, since distributed checkpoint keeps nothing else.
FORMAT_KEY, FORMAT = "fp8comm_format", 1

_REQUIRED = ("lr", "betas", "eps", "weight_decay")
_REFUSED = {
    "capturable": "its step cannot be captured in a CUDA graph",
    "differentiable": "its step has no backward",
}
# These choose among PyTorch's implementations, and say nothing of a saved state.
_IMPLEMENTATION = ("foreach", "fused", *_REFUSED)


def _as_number(what: str, value: object) -> float:
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real):
        raise TypeError(f"{what} is {value!r}; it takes a number, or a tensor of one")
    return float(number)


def _within(what: str, value: object, limit: float = math.inf) -> float:
    if not 0 <= (number := _as_number(what, value)) < limit:
        raise ValueError(f"{what} is {number}; it takes at least 0, and less than {limit}")
    return number


def numbers(operation: str, group: Mapping[str, Any]) -> dict[str, float]:
    """The options for the kernel. A scheduler that ends at 0 may round the rate to just below."""
    if not math.isfinite(rate := _as_number(f"{operation}: lr", group["lr"])):
        raise ValueError(f"{operation}: lr is {rate}; it takes a finite number")
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: betas is {group['betas']!r}; it takes a pair") from None
    return {
        "lr": rate,
        "beta1": _within(f"{operation}: betas[0]", first, 1),
        "beta2": _within(f"{operation}: betas[1]", second, 1),
        "eps": _within(f"{operation}: eps", group["eps"]),
        "weight_decay": _within(f"{operation}: weight_decay", group["weight_decay"]),
    }


def check(operation: str, group: Mapping[str, Any]) -> None:
    """For a new group."""
    _within(f"{operation}: lr", group["lr"])
    numbers(operation, group)
    for name, reason in _REFUSED.items():
        if group[name]:
            raise ValueError(f"{operation}: {name} is True, but {reason}; it takes False")
    if not group["decoupled_weight_decay"]:
        raise ValueError(f"{operation}: decoupled_weight_decay is False; it takes True")


def check_format(operation: str, group: Mapping[str, Any]) -> None:
    # torch.optim.AdamW's groups have none, and format 1 differs from them only in dtypes.
    found = group.get(FORMAT_KEY, FORMAT)
    if found != FORMAT:
        raise ValueError(
            f"{operation}: the state has format {found!r}, and this release reads format {FORMAT}; "
            "upgrade fp8comm"
        )


def restored(operation: str, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that group `own` has after the load."""
    check_format(operation, given)
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"{operation}: a group has no {missing[0]!r}; it takes an AdamW's state")
    kept = {name: own[name] for name in _IMPLEMENTATION}
    fixed = {"decoupled_weight_decay": True, FORMAT_KEY: FORMAT}
    group = {"amsgrad": False, "maximize": False, **given, **kept, **fixed}
    numbers(operation, group)
    # A full state dict of distributed checkpoint turns the pair into a list.
    return group | {"betas": tuple(group["betas"])}
