from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fp8comm._compress import no_compression
from fp8comm.ddp import _hook as ddp_hook
from fp8comm.fsdp import _switch as fsdp_switch
from fp8comm.tp import _suspension as tp_suspension


@contextmanager
def exact(model: nn.Module) -> Iterator[None]:
    """Within the block, `model` computes with its master weights, and nothing is rounded.

    It suspends fsdp.enable, ddp.enable and PrepareFp8Input for `model`, and any compress block
    around it. Blocks nest, and every setting is back when the outermost one ends, however it ends.
    Enter it alike on every rank, outside forward and backward. It reshards the units.

    It may stand between a forward and its backward, but not around only one of them. What an
    `enable` inside it asks for holds once it has ended.

    Outside it, a sharded module's own attributes hold rounded weights from a forward until its
    backward, after unshard(), and where `reshard_after_forward=False` keeps them. Otherwise a unit
    that rounds, even the root, is resharded after a forward that no backward will follow.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"exact: model is a {type(model).__name__}; it takes an nn.Module")
    modules = set(model.modules())
    with (
        fsdp_switch.suspended(modules),
        ddp_hook.suspended(modules),
        tp_suspension.suspended(modules),
        no_compression(),
    ):
        yield
