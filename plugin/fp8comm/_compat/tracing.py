"""Tells whether a tracer or a dispatch mode is watching, and keeps them out where they must be."""

import sys

import torch
from torch._C import _DisableFuncTorch, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

# Unlike torch.compiler.disable, this decorator imports Dynamo only at the function's first call.
disable_dynamo = _disable_dynamo
disable_functorch = _DisableFuncTorch
disable_dispatch_modes = _disable_current_modes


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def is_traced() -> bool:
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0


def is_traced_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is a tracer's substitute for a plain tensor."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor)) and is_traced()
