"""The entry point of backend "fp8" and of FP8COMM_ENABLE.

It runs within every `import torch`. So it stands apart from the package and, unless that variable
is set, loads nothing. A build for another PyTorch then fails only the programs that use it.
"""

import importlib
import os
import sys
from typing import Any

VARIABLE = "FP8COMM_ENABLE"


def requested() -> str | None:
    """The variable's value, or None if it is unset or says no."""
    # Some files of variables, such as Docker's, pass quotes on.
    value = os.environ.get(VARIABLE, "").strip().strip("'\"").strip()
    return None if value.lower() in ("", "0", "false", "no", "off") else value


def _create(group: Any, options: object) -> Any:  # noqa: ANN401
    from fp8comm._compat.backend import create

    return create(group, options)


def register_backend() -> None:
    import torch.distributed as dist

    if dist.is_available() and "fp8" not in dist.Backend.backend_list:
        dist.Backend.register_backend("fp8", _create, extended_api=True, devices=["cpu", "cuda"])


def register() -> None:
    register_backend()
    if requested() is None:
        return
    try:
        # The package obeys the variable at the end of its import, which may be under way.
        importlib.import_module("fp8comm")
    except (ImportError, ValueError) as error:
        # PyTorch would bury an Exception under its advice to switch all entry points off.
        sys.exit(str(error))
