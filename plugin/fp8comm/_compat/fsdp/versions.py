"""Refuses an FSDP2 whose private names or ways fp8comm does not know."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

SUPPORTED = "2.11 to 2.16"


def _lacks(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"fsdp.enable: FSDP2 in PyTorch {torch.__version__} has no {name}; "
        f"fp8comm supports PyTorch {SUPPORTED}"
    )


def private_module(name: str) -> Any:  # noqa: ANN401
    """One of the modules that implement FSDP2."""
    path = f"torch.distributed.fsdp._fully_shard.{name}"
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        raise _lacks(path) from error


@contextmanager
def naming_versions() -> Iterator[None]:
    """Within it, an attribute that an object of FSDP2 lacks is reported as by first_attribute."""
    try:
        yield
    except AttributeError as error:
        owner = type(error.obj)
        if owner.__module__.startswith("torch.distributed.fsdp."):
            raise _lacks(f"{owner.__name__}.{error.name}") from error
        raise


def first_attribute(owner: object, *names: str) -> Any:  # noqa: ANN401
    """The attribute by the first of `names` that this PyTorch has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise _lacks(f"{getattr(owner, '__name__', type(owner).__name__)}.{names[0]}")


def require_attributes(owner: object, names: str) -> None:
    for name in names.split():
        first_attribute(owner, name)


def check_hooks_run_eagerly() -> None:
    """Older versions can trace their hooks, and then manage the unsharded memory differently."""
    if getattr(private_module("_fsdp_common"), "compiled_autograd_enabled", bool)():
        raise NotImplementedError(
            "fsdp.enable: compiled autograd traces FSDP2's hooks, and cannot trace fp8comm's; "
            "compile the blocks only, or enable with weights=None and grads=None"
        )
