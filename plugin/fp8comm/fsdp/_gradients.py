"""Reduce-scatters a unit's gradients among the ranks that shard it."""

from contextlib import nullcontext
from functools import reduce

import torch
import torch.distributed as dist

from fp8comm import _C, _groups, _routing
from fp8comm._arguments import WIDE
from fp8comm._compat.fsdp.versions import check_hooks_run_eagerly
from fp8comm._gradient_rng import GradientRng, drawing_apart
from fp8comm._recipe import native
from fp8comm._routing import Payload, RecipeChoice, Route
from fp8comm._stats import count_fallbacks
from fp8comm.fsdp._unit import Member, Unit


def trained_members(unit: Unit) -> list[Member]:
    return [member for member in unit.members if member.parameter.trainable]


def reduce_dtype(unit: Unit) -> torch.dtype:
    """FSDP2 reduces a unit in one dtype."""
    dtypes = [member.parameter.reduce_dtype for member in trained_members(unit)]
    return reduce(torch.promote_types, dtypes) if dtypes else torch.float32


def shard_bytes(unit: Unit, dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(m.parameter.padded_shard_numel for m in trained_members(unit))


def _payload(unit: Unit, member: Member, dtype: torch.dtype, choice: RecipeChoice) -> Payload:
    parameter = member.parameter
    payload = Payload(tuple(parameter.shape), parameter.dim, dtype, dtype, member.verdict.gradient)
    return _routing.routed(payload, unit.ranks, choice, _routing.reduce_scatter_bytes)


def route(unit: Unit, dtype: torch.dtype, choice: RecipeChoice) -> Route:
    """How the gradients of the trained members travel."""
    unit = unit.largest
    payloads = [_payload(unit, member, dtype, choice) for member in trained_members(unit)]
    stock_bytes = unit.stock_bytes(unit.ranks * shard_bytes(unit, dtype))
    if dtype not in WIDE:
        return Route([payload.reason for payload in payloads], stock_bytes, stock_bytes, True)
    return _routing.route(
        payloads, unit.ranks, choice, _routing.reduce_scatter_bytes, stock_bytes, unit.shard_terms
    )


class GradientScatter:
    def __init__(self, unit: Unit, choice: RecipeChoice, rng: GradientRng | None) -> None:
        self._unit, self._choice, self._rng = unit, choice, rng
        # HSDP's replicas must draw apart. The ranks of a TP group must not, or their copies of a
        # replicated weight would drift.
        self._recipe = drawing_apart(choice.recipe, unit.group.replica)
        self._plan: _C.GradientScatter | None = None
        self._describe(reduce_dtype(unit))
        # A setter can move the reduce-scatter to another group at any time.
        self._planned_for: tuple[dist.ProcessGroup, torch.dtype] | None = None

    def _describe(self, dtype: torch.dtype) -> None:
        unit = self._unit
        self._payloads = [_payload(unit, member, dtype, self._choice) for member in unit.members]

    def _make_plan(self, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
        check_hooks_run_eagerly()
        unit = self._unit
        self._describe(dtype)
        self._plan = None
        if not route(unit, dtype, self._choice).is_stock:
            named = zip(self._payloads, unit.members, strict=True)
            parameters = [payload.native(member.name) for payload, member in named]
            self._plan = _C.GradientScatter(
                _groups.communicator(group),
                unit.group.device,
                unit.name,
                parameters,
                native(self._recipe),
            )
        self._planned_for = group, dtype

    def run(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        group: dist.ProcessGroup,
        present: list[int],
        divisor: float,
    ) -> bool:
        """Returns False, and sends nothing, if the reduction is left to PyTorch."""
        if (group, x.dtype) != self._planned_for:
            self._make_plan(group, x.dtype)
        if self._plan is None:
            sent = (self._payloads[i] for i in present)
            why = _routing.TP_COPIES if self._unit.shard_terms.objection else _routing.NO_GAIN
            count_fallbacks(group, [why if p.is_quantized else p.reason for p in sent])
            _groups.communicator(group).count_unquantized(output.nbytes, True)
            return False
        with self._rng.reduction(x.device) if self._rng else nullcontext():
            self._plan.run(output, x, present, divisor)
        return True
