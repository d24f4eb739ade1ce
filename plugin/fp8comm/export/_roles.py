"""Which of a model's tensors stay wide because of their role in it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from fp8comm import _names, _policy
from fp8comm._arguments import WIDE
from fp8comm._compat.fsdp.group import groups_of
from fp8comm.export._state import Entry, parent_of

NOT_LINEAR = "not_linear"


def _is_linear(module: nn.Module, attribute: str, shape: torch.Size) -> bool:
    """Whether it is the weight of an nn.Linear, or a stack of experts."""
    if len(shape) == 2:
        return isinstance(module, nn.Linear) and attribute == "weight"
    is_stack = len(shape) == 3 and not isinstance(module, nn.Conv1d | nn.ConvTranspose1d)
    return is_stack and _policy.is_operand(module, attribute, shape)


def _candidates(
    paths: _names.Paths, state: Mapping[str, Entry]
) -> dict[_policy.Candidate, list[str]]:
    """The parameters, each with its names in the state."""
    computes_in = {
        holder: parameter.unsharded_dtype
        for group in groups_of(paths)
        for parameter in group.parameters
        for holder in parameter.holders
    }
    aliases: dict[int, dict[str, tuple[nn.Module, str]]] = defaultdict(dict)
    for name, entry in state.items():
        if isinstance(entry.tensor, nn.Parameter) and entry.module in paths:
            aliases[id(entry.tensor)][name] = (entry.module, name.rpartition(".")[2])
    found = {}
    for named in aliases.values():
        names, holders = list(named), list(named.values())
        tensor = state[names[0]].tensor
        dtype = computes_in.get(holders[0], tensor.dtype)
        found[_policy.Candidate(holders, tensor.shape, dtype, tensor.requires_grad)] = names
    return found


def reasons_of(
    operation: str, paths: _names.Paths, state: Mapping[str, Entry], exempt: Iterable[str]
) -> dict[str, str]:
    """For each name, why it stays wide, or ""."""
    candidates = _candidates(paths, state)
    verdicts = _policy.decide(operation, paths, list(candidates), exempt)
    routers = set(_policy.routers(paths))
    reasons = {name: "vector" if e.tensor.dim() < 2 else NOT_LINEAR for name, e in state.items()}
    for (candidate, names), verdict in zip(candidates.items(), verdicts, strict=True):
        module, attribute = candidate.holders[0]
        if len(candidate.shape) < 2:
            continue
        if state[names[0]].tensor.dtype not in WIDE:
            reason = "dtype"
        elif verdict.weight not in ("", _policy.SMALL):
            reason = verdict.weight
        elif module in routers:
            reason = "router"
        elif not _is_linear(module, attribute, candidate.shape):
            reason = NOT_LINEAR
        else:
            reason = "tied" if len(names) > 1 else verdict.weight
        reasons.update(dict.fromkeys(names, reason))

    # An engine fuses a block's projections and takes them in one format, so a small one, such as
    # the keys' in a large mixture of experts, follows the others.
    blocks = {
        parent_of(parent_of(name))
        for name, reason in reasons.items()
        if not reason and state[name].tensor.dim() == 2
    }
    return {
        name: "" if reason == _policy.SMALL and parent_of(parent_of(name)) in blocks else reason
        for name, reason in reasons.items()
    }
