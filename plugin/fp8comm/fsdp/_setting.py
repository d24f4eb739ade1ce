"""What a call of enable asked for one unit, and how its gradients are then expected to travel."""

from dataclasses import dataclass
from functools import cached_property

from fp8comm import _topology
from fp8comm._gradient_rng import GradientRng
from fp8comm._routing import RecipeChoice, Route
from fp8comm.fsdp import _gradients, _replicas
from fp8comm.fsdp._unit import Unit


@dataclass(frozen=True)
class Setting:
    """Its routes are those at enable. A backward plans with the dtype and gradients that it has."""

    unit: Unit
    weights: RecipeChoice | None
    grads: RecipeChoice | None
    # Shared by the model's units. Set if `grads` is stochastic.
    rng: GradientRng | None = None

    @cached_property
    def scatter_route(self) -> Route | None:
        if self.grads is None:
            return None
        return _gradients.route(self.unit, _gradients.reduce_dtype(self.unit), self.grads)

    @cached_property
    def all_reduce_route(self) -> Route | None:
        unit, replicas = self.unit, self.unit.group.replica_group
        if self.grads is None or replicas is None:
            return None
        trained = [i for i, member in enumerate(unit.members) if member.parameter.trainable]
        dtype, is_custom = _gradients.reduce_dtype(unit), unit.group.has_custom_all_reduce
        return _replicas.route(
            unit, trained, dtype, replicas.size(), self.grads, is_custom=is_custom
        )

    def connect_links(self) -> None:
        """Collective. Links take memory, so a reduction that is left to PyTorch gets none."""
        group = self.unit.group
        shards = group.process_group if group.is_sharded else None
        for ranks, route in (
            (group.replica_group, self.all_reduce_route),
            (shards, self.scatter_route),
        ):
            # A unit that trains nothing has no reasons.
            if ranks and route and route.reasons and not route.is_stock:
                _topology.connect_links(ranks, group.device)
