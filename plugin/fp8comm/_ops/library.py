"""Defines the torch.library operators.

A public function checks its arguments in code that Dynamo can trace. Then it calls its operator
if a tracer or autograd must see the call, and otherwise the extension, which takes less time.
Operators take a recipe and a group by name. They are told their result's shape, since a compiler's
cache knows a graph by its arguments, and one name may stand for groups of any size.
"""

from collections.abc import Callable
from typing import Any

import torch

from fp8comm._compat import compiler

Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("fp8comm", "DEF")


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def define(schema: str, kernel: Operator, fake: Operator, *, ordered: bool = False) -> Operator:
    """ordered: compilers keep each call, in its place among all such. It may write no input."""
    # Not custom_op, whose first call imports Dynamo, which takes seconds.
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator: Operator = getattr(torch.ops.fp8comm, name).default

    def patch_and_fake(*arguments: object) -> object:
        compiler.patch_passes(operator)
        return fake(*arguments)

    if ordered:
        compiler.mark_ordered(_LIBRARY, name, operator)
    torch.library.register_fake(
        f"fp8comm::{name}", patch_and_fake if ordered else fake, lib=_LIBRARY
    )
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
