"""One call for every kind of data parallelism. fsdp.enable and ddp.enable do the work."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import nn

from fp8comm import _names
from fp8comm._compat.fsdp.versions import naming_versions
from fp8comm._compat.modules import Stages
from fp8comm._recipe import Recipe
from fp8comm._routing import RecipeChoice
from fp8comm._wrapped import FSDP1_ADVICE, Wrapped
from fp8comm.ddp import _enable as ddp
from fp8comm.fsdp import _enable as fsdp
from fp8comm.fsdp._unit import units_of

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage


@dataclass(frozen=True)
class Request:
    """What enable, or FP8COMM_ENABLE, was asked for."""

    weights: RecipeChoice | None
    grads: RecipeChoice | None
    exempt: Sequence[str]
    include: Sequence[str]
    keep_fp8: bool | list[str] = False

    def patterns(self) -> list[tuple[str, str]]:
        """Each with the name of its argument."""
        kept = [] if isinstance(self.keep_fp8, bool) else self.keep_fp8
        lists = {"exempt": self.exempt, "include": self.include, "keep_fp8": kept}
        return [(argument, p) for argument, patterns in lists.items() for p in patterns]

    def keep_among(self, names: Collection[str]) -> bool | list[str]:
        """`keep_fp8`, without the patterns that match none of `names`."""
        if isinstance(self.keep_fp8, bool):
            return self.keep_fp8
        return [pattern for pattern in self.keep_fp8 if matches(pattern, names)]

    def patterns_among(self, names: Collection[str]) -> tuple[list[str], list[str]]:
        """Those of `exempt` and of `include` that match any of `names`."""
        return (
            [pattern for pattern in self.exempt if matches(pattern, names)],
            [pattern for pattern in self.include if matches(pattern, names)],
        )


def matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def warn(text: str) -> None:
    """On rank 0, or in a process without a group."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        logging.getLogger("fp8comm").warning(text)


def check_patterns(
    operation: str, patterns: Iterable[tuple[str, str]], names: Collection[str], is_whole: bool
) -> None:
    """is_whole: whether `names` are all that a pattern could be meant for."""
    for argument, pattern in patterns:
        if is_whole:
            _names.matching(f"{operation}: {argument}", [pattern], names)
        elif not matches(pattern, names):
            warn(
                f"{operation}: {argument} has {pattern!r}, which matches no parameter on rank 0; "
                "unless it is meant for another rank's pipeline stage, correct it"
            )


def prepare(
    model: nn.Module, wrapped: Wrapped, request: Request, keep_earlier: bool = False
) -> list[Callable[[], None]]:
    """Makes every check but that of the patterns, and returns the changes to make.

    keep_earlier: leave alone the parts that an earlier call has covered.
    """
    changes = []
    if request.keep_fp8 and not wrapped.groups:
        raise ValueError("enable: keep_fp8 needs fully_shard, since DDP gathers no weights")
    if wrapped.groups:
        names = wrapped.fsdp_names()
        units = units_of(model, *request.patterns_among(names), request.keep_among(names))
        if units := [u for u in units if not keep_earlier or u.group.attachment is None]:
            changes.append(fsdp.prepare(model, units, request.weights, request.grads))
    if wrapped.replicas:
        exempt, include = request.patterns_among(wrapped.ddp_names())
        if change := ddp.prepare(model, request.grads, exempt, include, keep_earlier):
            changes.append(change)
    return changes


def _as_module(what: str, given: object) -> nn.Module:
    # A pipeline stage holds its module under this name.
    module = given if isinstance(given, nn.Module) else getattr(given, "submod", None)
    if isinstance(module, nn.Module):
        return module
    raise TypeError(
        f"enable: {what} is a {type(given).__name__}; model takes an nn.Module or a "
        "PipelineStage, or a list of them"
    )


def _as_patterns(argument: str, given: Iterable[str]) -> list[str]:
    patterns = given if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns):
        return patterns
    raise TypeError(f"enable: {argument} is {given!r}; it takes a list of patterns of names")


def enable(
    model: nn.Module | PipelineStage | Sequence[nn.Module | PipelineStage],
    *,
    weights: Recipe | str | None = "auto",
    grads: Recipe | str | None = "auto",
    exempt: Iterable[str] = (),
    include: Iterable[str] = (),
    keep_fp8: bool | Iterable[str] = False,
) -> None:
    """Makes whichever of FSDP2, HSDP, replicate() and DDP it finds in `model` communicate in FP8.

    Call it after wrapping and between steps, alike on every rank. It replaces what an earlier call
    or FP8COMM_ENABLE set.

    A pattern matches any name of a tied parameter, and the names from before peft's get_peft_model.
    One that matches no parameter that is sent is an error. With a list of stages it is a warning,
    if other ranks hold other stages.

    Under TORCH_DEVICE_BACKEND_AUTOLOAD=0, FP8COMM_ENABLE waits for `import fp8comm`. With the
    variable set, a DDP hook that is registered after the first forward is an error.

    model: a module, or a list of this rank's pipeline stages or of their modules.
    weights, grads, exempt, include, keep_fp8: as in fsdp.enable. Only FSDP2 and HSDP send weights.
    """
    if isinstance(model, list | tuple):
        root: nn.Module = Stages(_as_module(f"model[{i}]", part) for i, part in enumerate(model))
    else:
        root = _as_module("model", model)
    for_weights, for_grads = fsdp.choices("enable", weights, grads)
    request = Request(
        for_weights,
        for_grads,
        _as_patterns("exempt", exempt),
        _as_patterns("include", include),
        fsdp.as_keep("enable", for_weights, keep_fp8),
    )
    with naming_versions():
        wrapped = Wrapped.find(root)
        if wrapped.has_fsdp1:
            raise ValueError(f"enable: {FSDP1_ADVICE}")
        if wrapped.is_empty:
            raise ValueError(
                f"enable: model, a {type(model).__name__}, has no parameters under fully_shard, "
                "replicate() or DistributedDataParallel; wrap it first, and pass the wrapped "
                "module or one around it"
            )
        is_whole = root is model or wrapped.spans_the_job()
        check_patterns("enable", request.patterns(), wrapped.names(), is_whole)
        for change in prepare(root, wrapped, request):
            change()
