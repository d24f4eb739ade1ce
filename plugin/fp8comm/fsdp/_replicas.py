"""All-reduces a unit's gradients among its replicas, under HSDP or replicate().

FSDP2 hands over only what no replica has shared yet, and adds the result to `.grad` afterwards. So
a sum that was already all-reduced is never rounded again.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist

from fp8comm import _C, _groups, _routing
from fp8comm._compat.fsdp.versions import check_hooks_run_eagerly
from fp8comm._compress import is_compressed
from fp8comm._gradient_rng import GradientRng, drawing_apart
from fp8comm._recipe import native
from fp8comm._routing import Payload, RecipeChoice, Route
from fp8comm._stats import count_fallbacks
from fp8comm.fsdp._gradients import reduce_dtype
from fp8comm.fsdp._unit import Member, Unit


def stock_bytes(members: Sequence[Member], dtype: torch.dtype, replicas: int) -> int:
    numel = sum(member.parameter.padded_shard_numel for member in members)
    return 2 * _routing.ring_bytes(numel * dtype.itemsize, replicas)


def _payload(member: Member, dtype: torch.dtype, replicas: int, choice: RecipeChoice) -> Payload:
    shape = _routing.all_reduce_shape(member.parameter.padded_shard_shape, choice)
    payload = Payload(shape, 0, dtype, dtype, member.verdict.gradient)
    return _routing.routed(payload, replicas, choice, _routing.all_reduce_bytes)


def route(
    unit: Unit,
    present: Iterable[int],
    dtype: torch.dtype,
    replicas: int,
    choice: RecipeChoice,
    *,
    is_custom: bool = False,
) -> Route:
    """How the shards of the gradients of the members numbered in `present` travel.

    is_custom: whether the user has set an all-reduce, which then carries them all.
    """
    members = [unit.largest.members[i] for i in present]
    payloads = [_payload(member, dtype, replicas, choice) for member in members]
    stock = stock_bytes(members, dtype, replicas)
    if is_custom or not any(payload.is_quantized for payload in payloads):
        reasons = ["custom_all_reduce" if p.is_quantized else p.reason for p in payloads]
        return Route(reasons, stock, stock, True)
    return _routing.route(
        payloads, replicas, choice, _routing.all_reduce_bytes, stock, unit.replica_terms
    )


@dataclass(frozen=True)
class _Plan:
    """For the gradients of one backward, in the order of FSDP2's buffer."""

    dtype: torch.dtype
    present: list[int]
    route: Route
    shapes: list[torch.Size]
    sizes: list[int]
    recipes: list[_C.Recipe | None]


class ReplicaAllReduce:
    def __init__(
        self, unit: Unit, replicas: dist.ProcessGroup, choice: RecipeChoice, rng: GradientRng | None
    ) -> None:
        self._unit, self._replicas, self._choice, self._rng = unit, replicas, choice, rng
        self._recipe = native(drawing_apart(choice.recipe, unit.group.shard))
        self._plan: _Plan | None = None

    def _make_plan(self, dtype: torch.dtype, present: list[int]) -> _Plan:
        check_hooks_run_eagerly()
        # A tensor's place in the list decides who sums which part. Empty ones keep theirs, so that
        # the ranks of a tensor-parallel group round their copies of a weight alike.
        members = [self._unit.members[i] for i in present]
        found = route(self._unit, present, dtype, self._replicas.size(), self._choice)
        shapes = [member.parameter.padded_shard_shape for member in members]
        sizes = [shape.numel() for shape in shapes]
        recipes = [
            self._recipe if size and not reason else None
            for size, reason in zip(sizes, found.reasons, strict=True)
        ]
        return _Plan(dtype, present, found, shapes, sizes, recipes)

    def run(self, x: torch.Tensor, present: list[int], op: str) -> bool:
        """In place, on the current stream. `x` holds the padded shards numbered in `present`.

        Returns False, and sends nothing, if the all-reduce is left to PyTorch.
        """
        plan = self._plan
        if plan is None or (plan.dtype, plan.present) != (x.dtype, present):
            plan = self._plan = self._make_plan(x.dtype, present)
        if x.numel() != sum(plan.sizes):
            raise ValueError(
                f"fsdp.enable: the padded shards of the gradients of {self._unit.name} have "
                f"{sum(plan.sizes)} elements, but FSDP2 all-reduces {x.numel()}"
            )
        communicator = _groups.communicator(self._replicas)
        count_fallbacks(self._replicas, plan.route.reasons)
        if plan.route.is_stock:
            communicator.count_unquantized(x.nbytes, False)
            return False
        flat = x.split_with_sizes(plan.sizes)
        shards = [shard.view(shape) for shard, shape in zip(flat, plan.shapes, strict=True)]
        with self._rng.reduction(x.device) if self._rng else nullcontext():
            communicator.all_reduce_list(shards, plan.recipes, op)
        return True

    @cached_property
    def _custom_reasons(self) -> list[str]:
        unit, replicas = self._unit, self._replicas.size()
        every, dtype = range(len(unit.members)), reduce_dtype(unit)
        return route(unit, every, dtype, replicas, self._choice, is_custom=True).reasons

    def count_custom(self, present: list[int]) -> None:
        # compress keeps count of the calls that it covers.
        if not is_compressed(self._replicas, "all_reduce"):
            count_fallbacks(self._replicas, (self._custom_reasons[i] for i in present))
