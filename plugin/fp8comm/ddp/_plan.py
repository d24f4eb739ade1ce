"""How each parameter's gradient travels."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from fp8comm import _C, _routing
from fp8comm._arguments import WIDE
from fp8comm._compat import ddp
from fp8comm._compat.process_groups import backend_of
from fp8comm._copies import peers_of
from fp8comm._gradient_rng import GradientRng
from fp8comm._log import Section
from fp8comm._policy import EXEMPT, Verdict
from fp8comm._recipe import native
from fp8comm._routing import TP_COPIES, Payload, RecipeChoice, Terms
from fp8comm.ddp._accumulation import vote_bytes
from fp8comm.ddp._replica import Replica


class Item(NamedTuple):
    recipe: _C.Recipe | None
    # Set if its scale groups need another shape than the parameter's.
    shape: tuple[int, ...] | None


def _shape_in_bucket(parameter: torch.Tensor, shape: torch.Size) -> tuple[int, ...]:
    """A bucket holds a gradient in its parameter's memory format."""
    if parameter.is_contiguous():
        return tuple(shape)
    return tuple(shape[dim] for dim in parameter.dim_order())


def _payload(parameter: torch.Tensor, reason: str, ranks: int, choice: RecipeChoice) -> Payload:
    """With the shape of the largest tensor-parallel part, so that all peers' plans agree."""
    in_bucket = _shape_in_bucket(parameter, ddp.part_of(parameter).largest_shape)
    shape, dtype = _routing.all_reduce_shape(in_bucket, choice), parameter.dtype
    payload = Payload(shape, 0, dtype, dtype, reason)
    return _routing.routed(payload, ranks, choice, _routing.all_reduce_bytes)


def _item(parameter: torch.Tensor, payload: Payload, choice: RecipeChoice) -> Item:
    recipe = native(choice.recipe) if payload.is_quantized else None
    is_permuted = choice.uses_rows and not parameter.is_contiguous()
    return Item(recipe, _shape_in_bucket(parameter, parameter.shape) if is_permuted else None)


def _bytes(parameters: Collection[torch.Tensor]) -> int:
    return sum(ddp.part_of(p).largest_shape.numel() * p.itemsize for p in parameters)


def _stock_bytes(parameters: Collection[torch.Tensor], ranks: int) -> int:
    return 2 * _routing.ring_bytes(_bytes(parameters), ranks)


def _advice_on_buckets(whole_bytes: int, cap: int, saving: int, least_saving: int) -> str:
    """For gradients of `whole_bytes`, which would save `saving` in all buckets together."""
    anyway = 'grads="block" compresses them anyway'
    most_buckets = (saving - 1) // least_saving
    if most_buckets == 0:
        return f"these gradients are too small to pay on these links, even in one bucket; {anyway}"
    needed = math.ceil(whole_bytes / most_buckets / 2**20)
    return (
        f"buckets of {cap / 2**20:g} MB are too small to pay on these links; "
        f"give DDP bucket_cap_mb={needed} or more, or else {anyway}"
    )


class Plan:
    """Keyed by parameter and not by bucket, since DDP rebuilds its buckets after the first step."""

    def __init__(
        self,
        choice: RecipeChoice | None,
        verdicts: Mapping[torch.Tensor, Verdict],
        replica: Replica,
        terms: Terms,
    ) -> None:
        """verdicts: also of frozen parameters, since DDP may have a place for them in a bucket."""
        sparse, ranks = replica.sparse, replica.group.size()
        parts = list(map(ddp.part_of, verdicts))
        self.exempt = {p for p, verdict in verdicts.items() if verdict.gradient == EXEMPT}
        self.needs_hook = choice is not None or bool(self.exempt)
        # Whether all is too small to pay, and no compress block could round it either.
        self.only_counts = False
        # A parameter without an item is left to PyTorch.
        self.items: dict[torch.Tensor, Item] = {}
        # Why each gradient stays exact though it was asked for in FP8, or "".
        self.reasons: dict[torch.Tensor, str] = {}
        self.section = Section("grads", choice)
        self.rng: GradientRng | None = None
        # Whether tensor-parallel peers may put their copies of a weight in different buckets.
        self.has_uneven_peers = any(part.is_uneven for part in parts)
        self.recipe = native(choice.recipe) if choice else None
        if choice:
            self._route(choice, verdicts, replica, terms)
            if choice.recipe.stochastic:
                self.rng = GradientRng(peers_of(parts), ranks)
        # What a sparse gradient sends depends on the batch.
        left = [p for p in verdicts if p.requires_grad and p not in self.items and p not in sparse]
        self.section.add_bytes(_stock_bytes(left, ranks), _stock_bytes(left, ranks))

    def _route(
        self,
        choice: RecipeChoice,
        verdicts: Mapping[torch.Tensor, Verdict],
        replica: Replica,
        terms: Terms,
    ) -> None:
        sparse, ranks = replica.sparse, replica.group.size()
        payloads = {}
        for p, verdict in verdicts.items():
            reason = verdict.gradient or ("sparse" if p in sparse else "")
            payload = _payload(p, reason, ranks, choice)
            self.reasons[p] = payload.reason
            if p.dtype in WIDE and p not in sparse:
                payloads[p] = payload
        trained = {p: payload for p, payload in payloads.items() if p.requires_grad}
        stock_bytes = _stock_bytes(trained, ranks)
        voting = 2 * _routing.ring_bytes(vote_bytes(verdicts), ranks)
        whole_bytes, cap = _bytes(trained), max(replica.bucket_bytes, 1)
        # Each bucket takes an all-reduce, which must pay.
        buckets = min(len(trained), math.ceil(whole_bytes / cap))
        route = _routing.route(
            list(trained.values()),
            ranks,
            choice,
            _routing.all_reduce_bytes,
            stock_bytes - voting,
            terms._replace(least_saving=buckets * terms.least_saving),
        )
        self.reasons.update(zip(trained, route.reasons, strict=True))
        if not route.is_stock:
            self.section.add_bytes(route.sent_bytes + voting, stock_bytes)
            self.items = {p: _item(p, payload, choice) for p, payload in payloads.items()}
        elif TP_COPIES in route.reasons:
            self.section.advice = terms.objection
        elif saving := route.forgone_bytes:
            self.section.advice = _advice_on_buckets(whole_bytes, cap, saving, terms.least_saving)
            self.only_counts = backend_of(replica.group) is None
        # A rank does not round its own gradients.
        alone = _routing.ONE_RANK if ranks == 1 else ""
        sent = [p for p in verdicts if p.requires_grad and p.numel()]
        self.section.add_tensors(
            ((verdicts[p].name, self.reasons[p] or alone) for p in sent), ranks
        )
