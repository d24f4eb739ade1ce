"""Refuses an FSDP2 whose private names or ways fp8comm does not know."""

import importlib
from typing import Any

import torch

SUPPORTED = "2.11 to 2.16"


def first_attribute(owner: object, *names: str) -> Any:  # noqa: ANN401
    """The attribute by the first of `names` that this PyTorch has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise NotImplementedError(
        f"fsdp.enable: FSDP2 in PyTorch {torch.__version__} has no {type(owner).__name__}."
        f"{names[0]}; fp8comm supports PyTorch {SUPPORTED}"
    )


def require_attributes(owner: object, names: str) -> None:
    for name in names.split():
        first_attribute(owner, name)


def check_hooks_run_eagerly() -> None:
    """Older versions can trace their hooks, and then manage the unsharded memory differently."""
    common = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_common")
    if getattr(common, "compiled_autograd_enabled", bool)():
        raise NotImplementedError(
            "fsdp.enable: compiled autograd traces FSDP2's hooks, and cannot trace fp8comm's; "
            "compile the blocks only, or enable with weights=None and grads=None"
        )
