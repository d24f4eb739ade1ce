"""How each parameter's gradient travels."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from fp8comm import _C, _routing
from fp8comm._arguments import WIDE
from fp8comm._compat import ddp
from fp8comm._gradient_rng import GradientRng
from fp8comm._log import Section
from fp8comm._policy import EXEMPT, Verdict
from fp8comm._recipe import native
from fp8comm._routing import Payload, RecipeChoice
from fp8comm.ddp._accumulation import vote_bytes


class Item(NamedTuple):
    recipe: _C.Recipe | None
    # Set if its scale groups need another shape than the parameter's.
    shape: tuple[int, ...] | None


def _shape_in_bucket(parameter: torch.Tensor) -> tuple[int, ...]:
    """A bucket holds a gradient in its parameter's memory format."""
    if parameter.is_contiguous():
        return tuple(parameter.shape)
    return tuple(parameter.shape[dim] for dim in parameter.dim_order())


def _stock_bytes(parameters: Collection[torch.Tensor], ranks: int) -> int:
    return 2 * _routing.ring_bytes(sum(parameter.nbytes for parameter in parameters), ranks)


class Plan:
    """Keyed by parameter and not by bucket, since DDP rebuilds its buckets after the first step."""

    def __init__(
        self,
        choice: RecipeChoice | None,
        verdicts: Mapping[torch.Tensor, Verdict],
        sparse: Collection[torch.Tensor],
        ranks: int,
        least_saving: int,
    ) -> None:
        """verdicts: also of frozen parameters, since DDP may have a place for them in a bucket."""
        self.exempt = {p for p, verdict in verdicts.items() if verdict.gradient == EXEMPT}
        self.needs_hook = choice is not None or bool(self.exempt)
        # A parameter without an item is left to PyTorch.
        self.items: dict[torch.Tensor, Item] = {}
        # Why each gradient stays exact though it was asked for in FP8, or "".
        self.reasons: dict[torch.Tensor, str] = {}
        self.section = Section("grads", choice)
        self.rng: GradientRng | None = None
        if choice:
            self._route(choice, verdicts, sparse, ranks, least_saving)
            if choice.recipe.stochastic:
                self.rng = GradientRng(ddp.tensor_parallel_groups(verdicts), ranks)
        # What a sparse gradient sends depends on the batch.
        left = [p for p in verdicts if p.requires_grad and p not in self.items and p not in sparse]
        self.section.add_bytes(_stock_bytes(left, ranks), _stock_bytes(left, ranks))

    def _route(
        self,
        choice: RecipeChoice,
        verdicts: Mapping[torch.Tensor, Verdict],
        sparse: Collection[torch.Tensor],
        ranks: int,
        least_saving: int,
    ) -> None:
        traffic = _routing.all_reduce_bytes
        payloads = {}
        for p, verdict in verdicts.items():
            reason = verdict.gradient or ("sparse" if p in sparse else "")
            shape = _routing.all_reduce_shape(_shape_in_bucket(p), choice)
            payload = Payload(shape, 0, p.dtype, p.dtype, reason)
            payload = _routing.routed(payload, ranks, choice, traffic)
            self.reasons[p] = payload.reason
            if p.dtype in WIDE and p not in sparse:
                payloads[p] = payload
        trained = {p: payload for p, payload in payloads.items() if p.requires_grad}
        stock_bytes = _stock_bytes(trained, ranks)
        voting = 2 * _routing.ring_bytes(vote_bytes(verdicts), ranks)
        route = _routing.route(
            list(trained.values()), ranks, choice, traffic, stock_bytes - voting, least_saving
        )
        self.reasons.update(zip(trained, route.reasons, strict=True))
        if not route.is_stock:
            self.section.add_bytes(route.sent_bytes + voting, stock_bytes)
            for p, payload in payloads.items():
                recipe = native(choice.recipe) if payload.is_quantized else None
                permuted = choice.uses_rows and not p.is_contiguous()
                self.items[p] = Item(recipe, payload.shape if permuted else None)
        # A rank does not round its own gradients.
        alone = _routing.ONE_RANK if ranks == 1 else ""
        sent = [p for p in verdicts if p.requires_grad and p.numel()]
        self.section.add_tensors(
            ((verdicts[p].name, self.reasons[p] or alone) for p in sent), ranks
        )
