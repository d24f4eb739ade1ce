"""The structure of an nn.Module."""

from collections.abc import Iterator

from torch import nn

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


class Stages(nn.ModuleList):
    """The stages of a pipeline on one rank. They are parts of one model, and keep its names."""


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With their names. That of a stage, and of what a wrapper holds, is empty."""
    wrapped = ("module",) if isinstance(module, nn.parallel.DistributedDataParallel) else _WRAPPERS
    # named_children() would list a shared module under one name only.
    for name, child in module._modules.items():
        if child is not None:
            yield "" if name in wrapped or isinstance(module, Stages) else name, child


def kernel_size(module: nn.Module) -> tuple[int, ...] | None:
    """None unless it is a convolution."""
    return module.kernel_size if isinstance(module, nn.modules.conv._ConvNd) else None
