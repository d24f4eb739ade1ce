import math

import torch

from fp8comm import _C
from fp8comm._arguments import FP8, WIDE, check_tensor
from fp8comm._compat.tracing import is_traced
from fp8comm._ops.library import define


def _fill_float(tensor: torch.Tensor) -> None:
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if in_memory_order.is_contiguous():
        _C.fill_empty(in_memory_order)
        torch.autograd.graph.increment_version(tensor)
        return
    # The kernel would overwrite the gaps too. As integers, no NaN is changed on the way.
    value = tensor.new_empty(())
    _C.fill_empty(value)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]
    tensor.view(bits).fill_(value.view(bits))


_FILL_FLOAT = define("fill_empty_(Tensor(a!) tensor) -> ()", _fill_float, lambda tensor: None)


def fill_empty_(tensor: torch.Tensor) -> torch.Tensor:
    """Fills with the dtype's own NaN, or an integer's maximum, and returns `tensor`.

    It runs on the current stream. Packed FP4 has no NaN, and is refused.
    """
    check_tensor("fill_empty_: tensor", tensor)
    dtype = tensor.dtype
    if dtype in FP8 or dtype in WIDE:
        (_FILL_FLOAT if is_traced() else _fill_float)(tensor)
    elif dtype == torch.float4_e2m1fn_x2:
        raise TypeError(f"fill_empty_: {dtype} has no NaN; fill its view(torch.uint8) instead")
    elif dtype.is_floating_point or dtype.is_complex:
        tensor.fill_(math.nan)
    else:
        tensor.fill_(True if dtype == torch.bool else torch.iinfo(dtype).max)
    return tensor
