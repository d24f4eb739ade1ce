"""How each of a unit's weights travels."""

from dataclasses import dataclass, replace

import torch

from fp8comm import _routing
from fp8comm._arguments import WIDE
from fp8comm._compat.torchao import is_wrapped
from fp8comm._policy import EXEMPT, SUBCLASS
from fp8comm._routing import ONE_RANK, Payload, RecipeChoice, Route
from fp8comm.fsdp import _float8_linear, _keep
from fp8comm.fsdp._unit import Member, Unit


@dataclass(frozen=True)
class Weight:
    member: Member
    payload: Payload
    # Whether the shard is first cast to the payload's dtype, since the kernels have no such cast.
    needs_cast: bool = False
    # Whether keep_fp8 keeps it. Any other payload with keep_fp8 is for torchao.
    is_kept: bool = False

    @property
    def differs_from_stock(self) -> bool:
        """Whether its unsharded parameter is not what FSDP2 alone would make now."""
        parameter = self.member.parameter
        return self.payload.keep_fp8 or is_wrapped(parameter.master) or parameter.was_cast


def _check_class(unit: Unit, member: Member) -> None:
    master = member.parameter.master
    if is_wrapped(master) and unit.group.reshards_to_fewer_ranks:
        raise ValueError(
            f"fsdp.enable: {member.name} is of torchao's all-gather subclass, which FSDP2 "
            "cannot regather after an integer reshard_after_forward; "
            "convert the model without enable_fsdp_float8_all_gather"
        )
    if member.parameter.is_subclass:
        raise TypeError(
            f"fsdp.enable: {member.name} has become a {type(master).__name__}; call enable again"
        )


def _describe(unit: Unit, member: Member, choice: RecipeChoice) -> Weight:
    _check_class(unit, member)
    parameter = member.parameter
    source, dtype = parameter.master.dtype, parameter.unsharded_dtype
    if _keep.is_kept(unit, member, choice):
        payload = Payload(tuple(parameter.shape), parameter.dim, source, dtype, keep_fp8=True)
        return Weight(member, payload, is_kept=True)
    # A module that multiplies in FP8 would round it anyway.
    keep_fp8 = (
        _float8_linear.multiplies_in_fp8(parameter, choice)
        and member.verdict.weight != EXEMPT
        and source in WIDE
        and dtype in WIDE
        and not member.is_empty
        # FSDP2's own regather knows only wide values.
        and not unit.group.reshards_to_fewer_ranks
    )
    reason = "" if keep_fp8 else member.verdict.weight
    payload = Payload(tuple(parameter.shape), parameter.dim, source, dtype, reason, keep_fp8)
    payload = _routing.routed(payload, unit.ranks, choice, _routing.gather_bytes)
    if choice.is_auto and unit.ranks == 1 and payload.is_quantized:
        payload = payload._replace(reason=ONE_RANK, keep_fp8=False)
    if payload.is_quantized or source == dtype or (source == torch.float32 and dtype in WIDE):
        return Weight(member, payload)
    return Weight(member, payload._replace(source=dtype), needs_cast=True)


def plain_members(unit: Unit) -> list[Member]:
    """All but the tensor subclasses, which FSDP2 gathers through their own hooks."""
    return [member for member in unit.members if member.verdict.weight != SUBCLASS]


def weights_of(unit: Unit, choice: RecipeChoice) -> list[Weight]:
    """Describes the plain members, with the dtypes that they have now."""
    choice = _keep.choice_for(unit, choice)
    return [_describe(unit, member, choice) for member in plain_members(unit)]


def whole_bytes(unit: Unit) -> int:
    """The bytes that FSDP2 would gather for the plain members."""
    parameters = (member.parameter for member in plain_members(unit))
    return unit.ranks * sum(p.padded_shard_numel * p.unsharded_dtype.itemsize for p in parameters)


def route(unit: Unit, weights: list[Weight], choice: RecipeChoice) -> Route:
    if any(weight.member.parameter.is_split_unevenly for weight in weights):
        unit, weights = unit.largest, weights_of(unit.largest, choice)
    payloads = [weight.payload for weight in weights]
    stock_bytes = unit.stock_bytes(whole_bytes(unit))
    if any(weight.is_kept for weight in weights):
        # It is fp8comm's gather that hands them over, even where it saves no bytes.
        choice = replace(_keep.choice_for(unit, choice), is_auto=False)
    # No layout of nodes changes a bit of a gather.
    terms = unit.shard_terms._replace(objection="")
    found = _routing.route(payloads, unit.ranks, choice, _routing.gather_bytes, stock_bytes, terms)
    return found if weights else found._replace(is_stock=True)


def check_replaceable(operation: str, weights: list[Weight]) -> None:
    """Raises if making the unsharded parameters anew would drop an accumulated gradient."""
    for weight in weights:
        if weight.differs_from_stock and weight.member.parameter.has_unreduced_gradient:
            raise RuntimeError(
                f"{operation}: {weight.member.name} has an accumulated gradient, which would be "
                "lost; cast it, or switch it to or from FP8, only after a backward that syncs "
                "gradients"
            )
