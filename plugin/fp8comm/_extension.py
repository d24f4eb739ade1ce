"""Importing this loads the extension, or says why it cannot be loaded and how to mend that."""

import importlib
import sys
from typing import NoReturn

import torch

_PIP = "pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir"


def rebuild(variables: str = "") -> str:
    # Without --no-cache-dir, pip would reuse the wheel that it once made of an sdist or a commit.
    command = f"{variables} {_PIP} SOURCE".lstrip()
    return f"rebuild it with `{command}`, where SOURCE is its folder, sdist or git URL"


def is_the_program() -> bool:
    """Whether `python -m fp8comm` is importing the package, ahead of its __main__."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("fp8comm", "-mfp8comm")


def _refuse(message: str) -> NoReturn:
    if is_the_program():
        sys.exit(message)
    raise ImportError(message)


def _load() -> None:
    try:
        built = importlib.import_module("fp8comm._built")
    except ModuleNotFoundError:
        _refuse(
            f"{__file__} is in fp8comm's sources, which hold no extension; run `pip install "
            "--no-build-isolation .` in the checkout, and keep its plugin folder off Python's path"
        )
    # Backends have no stable ABI.
    if str(torch.__version__) != built.TORCH_VERSION:
        _refuse(
            f"fp8comm was built against PyTorch {built.TORCH_VERSION}, but this is "
            f"{torch.__version__}; {rebuild()}"
        )
    try:
        importlib.import_module("fp8comm._C")
    except ImportError as error:
        _refuse(f"fp8comm's extension does not load here ({error}); on this machine, {rebuild()}")


_load()
