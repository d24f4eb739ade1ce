"""A parameter group's options."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

# Of the saved state. It lies in each group, since distributed checkpoint keeps nothing else.
FORMAT_KEY, FORMAT = "fp8comm_format", 1

_REQUIRED = ("lr", "betas", "eps", "weight_decay")
_REFUSED = {
    "capturable": "its step cannot be captured in a CUDA graph",
    "differentiable": "its step has no backward",
}
# These choose among PyTorch's implementations, and say nothing of a saved state.
_IMPLEMENTATION = ("foreach", "fused", *_REFUSED)


def _check_number(what: str, value: object, limit: float = math.inf) -> None:
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(number, Real):
        raise TypeError(f"{what} is {value!r}; it takes a number, or a tensor of one")
    if not 0 <= float(number) < limit:
        raise ValueError(f"{what} is {number}; it takes at least 0, and less than {limit}")


def check(operation: str, group: Mapping[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        _check_number(f"{operation}: {name}", group[name])
    try:
        first, second = group["betas"]
    except (TypeError, ValueError):
        raise TypeError(f"{operation}: betas is {group['betas']!r}; it takes a pair") from None
    _check_number(f"{operation}: betas[0]", first, 1)
    _check_number(f"{operation}: betas[1]", second, 1)
    for name, reason in _REFUSED.items():
        if group[name]:
            raise ValueError(f"{operation}: {name} is True, but {reason}; it takes False")


def check_format(operation: str, group: Mapping[str, Any]) -> None:
    # torch.optim.AdamW's groups have none, and format 1 differs from them only in dtypes.
    found = group.get(FORMAT_KEY, FORMAT)
    if found != FORMAT:
        raise ValueError(
            f"{operation}: the state has format {found!r}, and this release reads format {FORMAT}; "
            "upgrade fp8comm"
        )


def restored(operation: str, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with which group `own` goes on."""
    check_format(operation, given)
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"{operation}: a group has no {missing[0]!r}; it takes an AdamW's state")
    kept = {name: own[name] for name in _IMPLEMENTATION}
    fixed = {"decoupled_weight_decay": True, FORMAT_KEY: FORMAT}
    group = {"amsgrad": False, "maximize": False, **given, **kept, **fixed}
    check(operation, group)
    # A full state dict of distributed checkpoint turns the pair into a list.
    return group | {"betas": tuple(group["betas"])}
