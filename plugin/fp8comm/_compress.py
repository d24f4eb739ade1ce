"""Sends the collectives of unmodified code in FP8."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._compat.process_groups import any_group_is_ours, backend_of
from fp8comm._compat.tracing import disable_dynamo, is_dynamo_loaded
from fp8comm._recipe import Recipe, as_recipe, native

_COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


def _as_names(collectives: Iterable[str]) -> list[str]:
    if isinstance(collectives, str) or not isinstance(collectives, Iterable):
        raise TypeError(f"compress: collectives is {collectives!r}; it takes a list of names")
    names = list(collectives)
    for name in names:
        if name not in _COLLECTIVES:
            raise ValueError(
                f"compress: collectives holds {name!r}; it takes {', '.join(_COLLECTIVES)}"
            )
    return names


def _as_count(min_bytes: int) -> int:
    try:
        count = operator.index(min_bytes)
    except TypeError:
        raise TypeError(f"compress: min_bytes is {min_bytes!r}; it takes an int") from None
    if not 0 <= count < 2**64:
        raise ValueError(f"compress: min_bytes is {count}; it takes 0 to 2**64 - 1")
    return count


def _covered(group: dist.ProcessGroup | None) -> list[_C.Backend] | None:
    if group is None:
        if not any_group_is_ours():
            raise ValueError(
                'compress: no group has backend "fp8"; call init_process_group("fp8") first'
            )
        return None
    backend = backend_of(_groups.resolve("compress", group))
    if backend is None:
        raise ValueError(f'compress: group has backend "{group.name()}"; it takes one with "fp8"')
    return [backend]


def _begin(
    recipe: Recipe | str,
    collectives: Iterable[str],
    group: dist.ProcessGroup | None,
    min_bytes: int,
) -> _C.Compression:
    chosen = native(as_recipe("compress", recipe))
    block = _C.Compression(chosen, _as_names(collectives), _as_count(min_bytes), _covered(group))
    block.begin()
    return block


_begin_untraced = disable_dynamo(_begin)


@contextmanager
def compress(
    recipe: Recipe | str = "block",
    *,
    collectives: Iterable[str] = ("all_reduce", "reduce_scatter"),
    group: dist.ProcessGroup | None = None,
    min_bytes: int = 1 << 20,
) -> Iterator[None]:
    """Within the block, torch.distributed's own calls on backend "fp8" travel in FP8.

    It acts on every thread of the process. All ranks enter and leave it between the same calls.
    Where blocks nest, a group follows the innermost one that covers it. What stays exact is
    counted in stats()["fallbacks"].

    A tensor with rows of 32 elements or more keeps its shape. Any other, such as a DDP or FSDP
    bucket, is taken as a vector, on which "row" and "tile" become "block". Lists, and tensors that
    are not contiguous, cost a copy.

    No rank knows the others' sizes in an all-to-all. So where it is named, the hosts first exchange
    32 bytes over a Gloo connection kept for that. They wait for each other, but not for the GPU.

    The messages of fp8comm's own functions and of `enable` are left alone. Calls that PyTorch still
    makes beside them, as with grads=None, are covered, unless they hold an exempt parameter. A CUDA
    graph keeps what held at its capture, whether it is replayed inside a block or outside.

    collectives: any of "all_reduce", "reduce_scatter", "all_gather" and "all_to_all".
    group: None stands for every group with backend "fp8", those made within the block included.
        It is a ValueError if there is none.
    min_bytes: a tensor of fewer bytes stays exact. That is a reduction's input, a gather's output,
        or the largest input that any rank gives to an all-to-all.
    """
    # Dynamo fails on a group's backends. Keeping it out would import it, which takes seconds.
    begin = _begin_untraced if is_dynamo_loaded() else _begin
    block = begin(recipe, collectives, group, min_bytes)
    try:
        yield
    finally:
        block.end()


@contextmanager
def no_compression() -> Iterator[None]:
    """Like compress(collectives=()), but it needs no group with backend "fp8"."""
    block = _C.Compression(native(Recipe()), [], 0, None)
    block.begin()
    try:
        yield
    finally:
        block.end()


@contextmanager
def paused(condition: bool = True) -> Iterator[None]:
    """If `condition` holds, this thread's calls are exact in any block of compress."""
    before = _C.pause_compression(True) if condition else True
    try:
        yield
    finally:
        if not before:
            _C.pause_compression(False)


def is_compressed(group: dist.ProcessGroup, collective: str) -> bool:
    """Whether a block of compress covers such a call, if this thread makes it now."""
    backend = backend_of(group)
    return backend is not None and _C.is_compressed(backend, collective)
