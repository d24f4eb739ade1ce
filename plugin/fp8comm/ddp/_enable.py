from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _log, _names, _policy
from fp8comm._arguments import check_device
from fp8comm._compat import ddp
from fp8comm._recipe import Recipe
from fp8comm._routing import as_choice
from fp8comm.ddp import _hook
from fp8comm.ddp._plan import Plan


def _candidates(wrapper: DistributedDataParallel) -> dict[torch.Tensor, _policy.Candidate]:
    """For each parameter that `wrapper` does not ignore."""
    ignored = ddp.ignored_parameters(wrapper)
    holders: dict[torch.Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in wrapper.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in ignored:
                holders[parameter].append((module, name))
    return {p: _policy.Candidate(holders[p], p.shape, p.dtype, p.requires_grad) for p in holders}


def _sparse(wrapper: DistributedDataParallel) -> set[torch.Tensor]:
    """DDP expects sparse gradients of these alone, and gives each a bucket of its own."""
    tables = (m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {p for table in tables if table.sparse for p in table.parameters(recurse=False)}


def _check(wrapper: DistributedDataParallel) -> None:
    check_device("ddp.enable: model", torch.device(wrapper.device_type))
    ddp.check_reducer(wrapper)
    if _hook.installed(wrapper) is None and (other := ddp.hook_name(wrapper)):
        raise ValueError(
            f"ddp.enable: model has the communication hook {other}, and DDP takes only one; "
            "leave out the register_comm_hook or the mixed_precision= that set it"
        )


def _report(plans: dict[DistributedDataParallel, Plan]) -> list[str]:
    return [
        line
        for wrapper, plan in plans.items()
        for line in _log.report(f"fp8comm.ddp: {type(wrapper.module).__name__}", [plan.section])
    ]


def enable(
    model: nn.Module, *, grads: Recipe | str | None = "auto", exempt: Iterable[str] = ()
) -> None:
    """Makes every DistributedDataParallel in `model` average its gradients in FP8.

    Call it between steps, alike on every rank. It replaces what an earlier call set.

    grads: "auto", a recipe, or None to give the reduction back to PyTorch.
    exempt: fnmatchcase patterns for the names, within `model`, of parameters to send unquantized.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ddp.enable: model is a {type(model).__name__}; it takes an nn.Module")
    choice = as_choice("ddp.enable", "grads", grads)
    paths = _names.module_paths(model)
    wrappers = {m: _candidates(m) for m in paths if isinstance(m, DistributedDataParallel)}
    if not wrappers:
        raise ValueError(
            f"ddp.enable: model, a {type(model).__name__}, has no DistributedDataParallel in it; "
            "wrap it first, and pass the wrapper or a module around that"
        )
    candidates = [candidate for own in wrappers.values() for candidate in own.values()]
    decided = _policy.decide("ddp.enable", paths, candidates, exempt)
    verdicts = dict(zip(candidates, decided, strict=True))

    plans = {}
    for wrapper, own in wrappers.items():
        chosen = {parameter: verdicts[candidate] for parameter, candidate in own.items()}
        plans[wrapper] = Plan(choice, chosen, _sparse(wrapper), wrapper.process_group.size())
    needing_hook = [wrapper for wrapper, plan in plans.items() if choice or plan.exempt]
    for wrapper in needing_hook:
        _check(wrapper)
    for wrapper, plan in plans.items():
        if hook := _hook.installed(wrapper):
            hook.plan = plan
        elif wrapper in needing_hook:
            _hook.install(wrapper, plan)
    _log.log(lambda: _report(plans))
