"""The entry point of backend "fp8".

It runs within every `import torch`. So it stands apart from the package and loads nothing, and a
build for another PyTorch fails only the programs that use it.
"""

from typing import Any


def _create(group: Any, options: object) -> Any:  # noqa: ANN401
    from fp8comm._compat.backend import create

    return create(group, options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "fp8" not in dist.Backend.backend_list:
        dist.Backend.register_backend("fp8", _create, extended_api=True, devices=["cpu", "cuda"])
