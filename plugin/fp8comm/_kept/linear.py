"""F.linear on a weight that was kept in FP8."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from fp8comm import _C
from fp8comm._arguments import WIDE
from fp8comm._compat.autograd import has_tangent, is_in_functorch
from fp8comm._compat.dtensor import is_plain_or_pending, waited
from fp8comm._compat.tracing import is_traced, is_traced_tensor
from fp8comm._kept import matmuls, shared_input
from fp8comm._ops.library import needs_gradient

if TYPE_CHECKING:
    from fp8comm._kept.weight import KeptWeight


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
    trained = weight if needs_gradient(weight) else None
    if is_traced():
        # A compiler merges equal casts by itself, and selective checkpointing counts them.
        output: torch.Tensor = matmuls.LINEAR(x, weight.codes, weight.scale, trained, bias, dtype)
        return output
    cast = shared_input.cast(waited(x), trained is not None, dtype)
    return _C.linear(x, weight.codes, weight.scale, trained, bias, dtype, cast)
