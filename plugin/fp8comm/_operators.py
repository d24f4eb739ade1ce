"""What the torch.library operators share. All use of PyTorch's private names for them is here.

A public function checks its arguments in code that Dynamo can trace. Then it calls its operator
if a tracer or autograd must see the call, and otherwise the extension, which takes less time.
Operators take a recipe and a group by name. They are told their result's shape, since a compiler's
cache knows a graph by its arguments, and one name may stand for groups of any size.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import _resolve_process_group
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fp8comm", "DEF")


def is_traced() -> bool:
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


def is_stand_in(tensor: torch.Tensor) -> bool:
    """Whether a tracer has put it in the place of a plain tensor."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor)) and is_traced()


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def group_named(name: Any) -> dist.ProcessGroup:  # noqa: ANN401
    return _resolve_process_group(name)


def _never_recomputed(fake: Operator) -> Operator:
    """PyTorch 2.11 recomputes ordered operators in a checkpoint, or to meet a memory budget."""

    def mark_and_fake(*arguments: object) -> object:
        tags = get_current_meta()
        # Only then are they a copy, made for the node that is being traced.
        if "from_node" in tags:
            tags["recompute"] = CheckpointPolicy.MUST_SAVE
        return fake(*arguments)

    return mark_and_fake


def define(schema: str, kernel: Operator, fake: Operator, *, ordered: bool = False) -> Operator:
    """ordered: compilers keep each call, in its place among all such. It may write no input."""
    # Not custom_op, whose first call imports Dynamo, which takes seconds.
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    if ordered:
        _LIBRARY._register_effectful_op(f"fp8comm::{name}", EffectType.ORDERED)
        fake = _never_recomputed(fake)
    torch.library.register_fake(f"fp8comm::{name}", fake, lib=_LIBRARY)
    operator: Operator = getattr(torch.ops.fp8comm, name).default
    return operator


def differentiate(operator: Any, gradient: Operator) -> None:  # noqa: ANN401
    """For an operator of which only the first argument, x, has a gradient.

    `gradient` takes that of the result, x's shape and dtype, and the other arguments.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:  # noqa: ANN401
        x, *ctx.others = inputs
        ctx.shape, ctx.dtype = list(x.shape), x.dtype

    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        return gradient(incoming, ctx.shape, ctx.dtype, *ctx.others), *[None] * len(ctx.others)

    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_LIBRARY)
