"""Checks that the public functions share. `what` names the operation and the argument."""

import operator
from collections.abc import Sequence

import torch

from fp8comm import _C
from fp8comm._compat.autograd import has_tangent
from fp8comm._compat.tracing import is_traced, is_traced_tensor

WIDE = (torch.float32, torch.bfloat16, torch.float16)
FP8 = (
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
)
# operator.index() would tie a traced graph to one value.
_INTS = (int, torch.SymInt)
_MOST_ELEMENTS = 2**56


def _check_class(what: str, value: object) -> None:
    name = type(value).__name__
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{what} is a {name}; it takes a torch.Tensor")
    if type(value) is torch.nn.Parameter or is_traced_tensor(value):
        return
    # Such a subclass has no memory of its own for the kernels to read.
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        hint = ", such as its to_local()" if hasattr(value, "to_local") else ""
        raise TypeError(f"{what} is a {name}; it takes a plain tensor{hint}")


def check_device(what: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{what} is on {device}; it takes cpu or cuda")
    if device.type == "cuda" and not _C.BUILT_WITH_CUDA:
        raise NotImplementedError(
            f"{what} is on {device}, but fp8comm was built without CUDA; "
            "install it again with nvcc on the PATH"
        )


def check_plain(what: str, value: torch.Tensor) -> None:
    if type(value) is not torch.Tensor:
        _check_class(what, value)
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{what} is {kind}; it takes a dense tensor")
    if not (_C.BUILT_WITH_CUDA if value.is_cuda else value.is_cpu):
        check_device(what, value.device)
    if has_tangent(value):
        raise ValueError(
            f"{what} has a forward-mode tangent, which the result would not follow; detach() it, "
            "or differentiate in reverse mode"
        )


def check_tensor(what: str, value: torch.Tensor) -> None:
    """For an argument that gets no gradient."""
    check_plain(what, value)
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{what} requires grad, but would get none; detach() it, or call under torch.no_grad()"
        )


def check_wide(what: str, dtype: object) -> None:
    if dtype not in WIDE:
        raise TypeError(f"{what} is {dtype}; it takes one of {', '.join(map(str, WIDE))}")


def check_has_rows(what: str, value: torch.Tensor) -> None:
    if value.dim() == 0:
        raise ValueError(f"{what} has 0 dimensions; it takes at least one, to divide among ranks")


def as_lengths(what: str, sizes: Sequence[int] | None, ranks: int) -> list[int]:
    """Empty for None, which stands for equal lengths."""
    if sizes is None:
        return []
    try:
        lengths = [size if isinstance(size, _INTS) else operator.index(size) for size in sizes]
    except TypeError:
        raise TypeError(f"{what} is {sizes!r}; it takes a list of ints") from None
    # A traced length may come from data. The extension checks it when it is known.
    if len(lengths) != ranks or (not is_traced() and min(lengths) < 0):
        raise ValueError(
            f"{what} is {lengths}; it takes {ranks} lengths, one a rank, of at least 0"
        )
    if not is_traced() and sum(lengths) > _MOST_ELEMENTS:
        raise ValueError(f"{what} is {lengths}; their sum is beyond the limit of 2^56")
    return lengths
