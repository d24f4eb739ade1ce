"""Lets fp8comm.exact reach PrepareFp8Input, whose own module takes seconds to import."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

_ATTRIBUTE = "_fp8comm_input_suspension"


class Suspension:
    """How many blocks of fp8comm.exact are open around one module."""

    def __init__(self) -> None:
        self.depth = 0


def suspension_of(module: nn.Module) -> Suspension:
    found: Suspension = vars(module).setdefault(_ATTRIBUTE, Suspension())
    return found


@contextmanager
def suspended(modules: Iterable[nn.Module]) -> Iterator[None]:
    suspensions = [suspension_of(module) for module in modules if _ATTRIBUTE in vars(module)]
    for suspension in suspensions:
        suspension.depth += 1
    try:
        yield
    finally:
        for suspension in suspensions:
            suspension.depth -= 1
