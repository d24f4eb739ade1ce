"""Reduces a unit's gradients."""

from dataclasses import replace
from functools import cached_property

import torch
import torch.distributed as dist

from fp8comm import _C, _groups
from fp8comm._arguments import WIDE
from fp8comm._recipe import Recipe, native
from fp8comm.fsdp._internals import check_hooks_run_eagerly
from fp8comm.fsdp._unit import Member, Unit

_SEED_STRIDE = 0x9E3779B97F4A7C15


def _native(member: Member) -> _C.Parameter:
    # A gradient has the reduce dtype, whatever its weight's dtypes are.
    wide, parameter = torch.float32, member.parameter
    return _C.Parameter(
        member.name, parameter.shape, parameter.dim, wide, wide, exempt=member.exempt
    )


def route(member: Member, recipe: Recipe) -> _C.Route:
    return _C.gradient_route(_native(member), member.parameter.reduce_dtype, native(recipe))


class GradientScatter:
    def __init__(self, unit: Unit, recipe: Recipe) -> None:
        # HSDP's replicas must draw apart. The ranks of a TP group must not, or their copies of a
        # replicated weight would drift.
        seed = (recipe.seed + unit.group.replica * _SEED_STRIDE) % 2**64
        self._unit, self._recipe = unit, replace(recipe, seed=seed)
        self._plan: _C.GradientScatter
        # A setter can move the reduce-scatter to another group at any time.
        self._planned_for: dist.ProcessGroup | None = None

    def run(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        group: dist.ProcessGroup,
        present: list[int],
        divisor: float,
    ) -> bool:
        """False, having sent nothing, if the kernels cannot sum the dtype of `x`."""
        if x.dtype not in WIDE:
            sent = [m for i in present if not (m := self._unit.members[i]).is_empty]
            exempt = sum(member.exempt for member in sent)
            _count(group, "exempt", exempt)
            _count(group, "dtype", len(sent) - exempt)
            return False
        if group is not self._planned_for:
            check_hooks_run_eagerly()
            parameters = [_native(member) for member in self._unit.members]
            self._plan = _C.GradientScatter(
                _groups.communicator(group), self._unit.name, parameters, native(self._recipe)
            )
            self._planned_for = group
        self._plan.run(output, x, present, divisor)
        return True

    @cached_property
    def _quantized(self) -> list[bool]:
        return [not (m.is_empty or route(m, self._recipe).fallback) for m in self._unit.members]

    def count_all_reduce(self, group: dist.ProcessGroup, present: list[int]) -> None:
        _count(group, "hsdp_all_reduce", sum(self._quantized[i] for i in present))


def _count(group: dist.ProcessGroup, reason: str, tensors: int) -> None:
    if tensors:
        _groups.communicator(group).count_fallbacks(reason, tensors)
