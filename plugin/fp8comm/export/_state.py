"""A model's state, under the names that it has without wrappers."""

from dataclasses import dataclass

import torch
from torch import nn

from fp8comm._compat.modules import children
from fp8comm.export._shard import Shard, shard_of


@dataclass(frozen=True)
class Entry:
    tensor: torch.Tensor
    shard: Shard
    # None if a hook of state_dict() has put it under a path that no module has.
    module: nn.Module | None


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in children(module) if not name), None)
    return module if inner is None else unwrapped(inner)


def _locate(model: nn.Module, key: str) -> tuple[str, nn.Module | None]:
    """Some wrappers leave their own names in a key of state_dict(), and some do not."""
    *parts, attribute = key.split(".")
    module: object = model
    names = []
    for part in parts:
        parent, module = module, getattr(module, part, None)
        is_wrapped = (
            isinstance(parent, nn.Module)
            and isinstance(module, nn.Module)
            and unwrapped(parent) is unwrapped(module)
        )
        if not is_wrapped:
            names.append(part)
    holder = unwrapped(module) if isinstance(module, nn.Module) else None
    return ".".join([*names, attribute]), holder


def state_of(operation: str, model: nn.Module) -> dict[str, Entry]:
    """It holds the masters, since state_dict() reshards FSDP2's units."""
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise ValueError(
            f"{operation}: model has peft's adapters, which an FP8 checkpoint has no place for; "
            "export what merge_and_unload() returns"
        )
    state = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        name, module = _locate(model, key)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{operation}: {name} is a {type(tensor).__name__}; it takes tensors")
        state[name] = Entry(tensor, shard_of(f"{operation}: {name}", tensor), module)
    if not state:
        raise ValueError(f"{operation}: model, a {type(model).__name__}, has an empty state_dict()")
    return state
