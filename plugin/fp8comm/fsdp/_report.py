"""Adds up what one forward and backward of the units will send."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from fp8comm import _log
from fp8comm._compat.fsdp.group import roots_of
from fp8comm._policy import SUBCLASS
from fp8comm._routing import ONE_RANK, TP_COPIES, RecipeChoice, Route, Terms, ring_bytes
from fp8comm.fsdp import _gradients, _keep, _replicas, _weights
from fp8comm.fsdp._setting import Setting
from fp8comm.fsdp._unit import Unit, class_name

_TOO_SMALL = (
    "units are too small to pay on these links; "
    'make them larger, or else a named recipe such as "block" compresses them anyway'
)


def _advise(section: _log.Section, route: Route, terms: Terms) -> None:
    if TP_COPIES in route.reasons:
        section.advice = terms.objection
    elif route.forgone_bytes and not section.advice:
        section.advice = _TOO_SMALL


def _notes_on_kept(units: Sequence[Unit], choice: RecipeChoice) -> list[str]:
    names: dict[str, list[str]] = defaultdict(list)
    for unit in units:
        for member in filter(_keep.is_asked, unit.members):
            names[_keep.outcome(unit, member, choice)].append(member.name)
    return [_log.listing(listed, what) for what, listed in names.items()]


def _weight_section(
    model: nn.Module, units: Sequence[Unit], choice: RecipeChoice | None
) -> _log.Section:
    section, roots, kept = _log.Section("weights", choice), roots_of(model), 0
    for unit in units:
        names = [member.name for member in unit.members if not member.is_empty]
        if not unit.group.is_sharded:
            section.add_tensors(((name, "replicated") for name in names), unit.ranks)
            continue
        whole_bytes = _weights.whole_bytes(unit)
        sent_bytes = stock_bytes = unit.stock_bytes(whole_bytes)
        if choice:
            weights = _weights.weights_of(unit, choice)
            route = _weights.route(unit, weights, choice)
            _advise(section, route, unit.shard_terms)
            sent_bytes = route.sent_bytes
            reasons = {w.member.name: why for w, why in zip(weights, route.reasons, strict=True)}
            section.add_tensors(((name, reasons.get(name, SUBCLASS)) for name in names), unit.ranks)
            section.kept[_keep.choice_for(unit, choice).kept] += sum(w.is_kept for w in weights)
            if not route.is_stock:
                kept += sum(w.payload.keep_fp8 and not w.is_kept for w in weights)
        section.add_bytes(sent_bytes, stock_bytes)
        backward_ranks = unit.group.ranks_of_backward_gather(roots)
        if backward_ranks != unit.ranks:
            sent_bytes = stock_bytes = ring_bytes(whole_bytes, backward_ranks)
        section.add_bytes(sent_bytes, stock_bytes)
    if choice:
        section.notes += _notes_on_kept(units, choice)
    if kept:
        section.notes.append(f"{kept} handed to Float8Linear in FP8")
    if SUBCLASS in section.names:
        section.notes.append("the bytes leave out what subclasses send through their own hooks")
    if any(unit.group.reshards_to_fewer_ranks for unit in units):
        section.notes.append("the regather after an integer reshard_after_forward stays wide")
    return section


def _gradient_section(settings: Sequence[Setting]) -> _log.Section:
    section = _log.Section("grads", settings[0].grads)
    for setting in settings:
        unit = setting.unit
        sent_bytes = stock_bytes = unit.stock_bytes(
            unit.ranks * _gradients.shard_bytes(unit, _gradients.reduce_dtype(unit))
        )
        if route := setting.scatter_route:
            sent_bytes = route.sent_bytes
            # A rank does not round its own gradients.
            reasons = [why or (ONE_RANK if unit.ranks == 1 else "") for why in route.reasons]
            named = zip(_gradients.trained_members(unit), reasons, strict=True)
            section.add_tensors(((m.name, why) for m, why in named if not m.is_empty), unit.ranks)
            _advise(section, route, unit.shard_terms)
        section.add_bytes(sent_bytes, stock_bytes)
    return section


def _all_reduce_section(settings: Sequence[Setting]) -> _log.Section:
    section = _log.Section("grads among replicas", settings[0].grads)
    for setting in settings:
        unit = setting.unit
        if unit.group.replica_group is None:
            continue
        dtype, replicas = _gradients.reduce_dtype(unit), unit.group.replica_group.size()
        members = _gradients.trained_members(unit)
        sent_bytes = stock_bytes = _replicas.stock_bytes(members, dtype, replicas)
        if route := setting.all_reduce_route:
            sent_bytes = route.sent_bytes
            named = zip(members, route.reasons, strict=True)
            section.add_tensors(((m.name, why) for m, why in named if not m.is_empty), replicas)
            _advise(section, route, unit.replica_terms)
        section.add_bytes(sent_bytes, stock_bytes)
    return section


def report(model: nn.Module, settings: Sequence[Setting]) -> list[str]:
    """`settings` are those of one call of enable."""
    units = [setting.unit for setting in settings]
    sections = [_weight_section(model, units, settings[0].weights)]
    # The gradients of a unit whose replicas have one rank each travel only in the all-reduce.
    if scattered := [s for s in settings if s.unit.ranks > 1 or not s.unit.group.replica_group]:
        sections.append(_gradient_section(scattered))
    if any(unit.group.replica_group for unit in units):
        sections.append(_all_reduce_section(settings))
    subject = f"fp8comm.fsdp: {class_name(model)}, {_log.count(len(units), 'unit')}"
    return _log.report(subject, sections)
