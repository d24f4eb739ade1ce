"""F.linear on a weight that was kept in FP8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from fp8comm._arguments import WIDE
from fp8comm._compat.autograd import has_tangent, is_in_functorch
from fp8comm._compat.dtensor import is_plain_or_pending, waited
from fp8comm._compat.tracing import is_traced_tensor
from fp8comm._kept import matmuls, shared_input

if TYPE_CHECKING:
    from fp8comm._kept.weight import KeptWeight


class _TileLinear(torch.autograd.Function):
    """It saves the input's transposed codes, and not the input."""

    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        x: torch.Tensor,
        weight: KeptWeight,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        trains_weight: bool,
    ) -> torch.Tensor:
        operands = shared_input.cast(waited(x), trains_weight)
        parts = [weight.codes, weight.scale]
        # The parts, since a hook that offloads what is saved would decode the weight itself.
        ctx.save_for_backward(*parts if ctx.needs_input_grad[0] else (), *operands[2:])
        ctx.dtypes = x.dtype, weight.dtype
        shape = (*x.shape[:-1], weight.shape[0])
        return matmuls.forward(operands[:2], parts, bias, shape, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        if torch.is_grad_enabled():
            raise RuntimeError(
                "keep_fp8: backward has create_graph=True, but an FP8 linear has no second "
                "derivative; leave its weight out of keep_fp8"
            )
        gradient, saved = waited(gradient), list(ctx.saved_tensors)
        parts, x = (saved[:2], saved[2:]) if ctx.needs_input_grad[0] else ([], saved)
        results = matmuls.backward(gradient, parts, x, *ctx.dtypes) if parts or x else []
        of_bias = None
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return results[0] if parts else None, results[-1] if x else None, of_bias, None, None


def _is_ordinary(tensor: torch.Tensor, weight: KeptWeight, casts: bool) -> bool:
    """Whether the kernels can read it, and F.linear would take it beside `weight`."""
    return (
        (is_plain_or_pending(tensor) or is_traced_tensor(tensor))
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.device == weight.device
        and (tensor.dtype in WIDE if casts else tensor.dtype == weight.dtype)
        and not has_tangent(tensor)
    )


def linear(x: torch.Tensor, weight: KeptWeight, bias: torch.Tensor | None) -> torch.Tensor:
    """Any call that it cannot serve goes to PyTorch, which decodes the weight or raises."""
    shape, device = weight.shape, weight.device
    casts = torch.is_autocast_enabled(device.type)
    if (
        weight.is_transposed
        or matmuls.obstacle(shape, weight.scaling, device)
        or is_in_functorch()
        or not (_is_ordinary(x, weight, casts) and x.shape[-1:] == shape[1:])
        or not (bias is None or (_is_ordinary(bias, weight, casts) and bias.shape == shape[:1]))
    ):
        return F.linear(x, weight, bias)
    dtype = torch.get_autocast_dtype(device.type) if casts else weight.dtype
    trains_weight = weight.requires_grad and torch.is_grad_enabled()
    output: torch.Tensor = _TileLinear.apply(x, weight, bias, dtype, trains_weight)
    return output
