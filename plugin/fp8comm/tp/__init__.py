"""FP8 traffic for PyTorch's tensor and sequence parallelism."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from fp8comm.tp._prepare import PrepareFp8Input

__all__ = ["PrepareFp8Input"]


def __getattr__(name: str) -> object:
    # Its base class brings DTensor and Dynamo with it, which take seconds to import.
    if name == "PrepareFp8Input":
        from fp8comm.tp._prepare import PrepareFp8Input

        return PrepareFp8Input
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
