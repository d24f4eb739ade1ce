from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fp8comm import _exempt
from fp8comm._arguments import check_device
from fp8comm._enabling import log, optional_recipe, summary
from fp8comm._recipe import Recipe
from fp8comm.ddp import _hook, _internals
from fp8comm.ddp._plan import Plan

_Names = dict[torch.Tensor, list[str]]


def _names(wrapper: DistributedDataParallel, paths: dict[nn.Module, list[str]]) -> _Names:
    """Every name of each parameter that `wrapper` does not ignore."""
    ignored = _internals.ignored_parameters(wrapper)
    names: _Names = defaultdict(list)
    for module in wrapper.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in ignored:
                names[parameter] += [_exempt.join(path, name) for path in paths[module]]
    return names


def _sparse(wrapper: DistributedDataParallel) -> set[torch.Tensor]:
    """DDP expects sparse gradients of these alone, and gives each a bucket of its own."""
    tables = (m for m in wrapper.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {p for table in tables if table.sparse for p in table.parameters(recurse=False)}


def _check(wrapper: DistributedDataParallel) -> None:
    check_device("ddp.enable: model", torch.device(wrapper.device_type))
    _internals.check_reducer(wrapper)
    if _hook.installed(wrapper) is None and (other := _internals.hook_name(wrapper)):
        raise ValueError(
            f"ddp.enable: model has the communication hook {other}, and DDP takes only one; "
            "leave out the register_comm_hook or the mixed_precision= that set it"
        )


def _report(wrapper: DistributedDataParallel, names: _Names, plan: Plan | None) -> list[str]:
    lines = [f"fp8comm.ddp: {type(wrapper.module).__name__}"]
    if plan is None:
        return [*lines, "  grads: left to PyTorch"]
    routes = [(aliases[0], plan.route(p)) for p, aliases in names.items() if p.requires_grad]
    lines += summary("grads", plan.recipe, routes)
    if wrapper.process_group.size() == 1:
        lines.append("  one rank, where nothing is sent")
    return lines


def enable(
    model: nn.Module, *, grads: Recipe | str | None = "block", exempt: Iterable[str] = ()
) -> None:
    """Makes every DistributedDataParallel in `model` average its gradients in FP8.

    Call it between steps, alike on every rank. It replaces what an earlier call set.

    grads: a recipe, or None to give the reduction back to PyTorch.
    exempt: fnmatchcase patterns for the names, within `model`, of parameters to send unquantized.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ddp.enable: model is a {type(model).__name__}; it takes an nn.Module")
    recipe = optional_recipe("ddp.enable", "grads", grads)
    paths = _exempt.module_paths(model)
    wrappers = {m: _names(m, paths) for m in paths if isinstance(m, DistributedDataParallel)}
    if not wrappers:
        raise ValueError(
            f"ddp.enable: model, a {type(model).__name__}, has no DistributedDataParallel in it; "
            "wrap it first, and pass the wrapper or a module around that"
        )
    every_name = [n for names in wrappers.values() for aliases in names.values() for n in aliases]
    matched = _exempt.matching("ddp.enable", exempt, every_name)
    if recipe:
        for wrapper in wrappers:
            _check(wrapper)

    plans: dict[DistributedDataParallel, Plan | None] = {}
    for wrapper, names in wrappers.items():
        exempted = {p for p, aliases in names.items() if not matched.isdisjoint(aliases)}
        plans[wrapper] = Plan(recipe, exempted, _sparse(wrapper)) if recipe else None
        _hook.follow(wrapper, plans[wrapper])
    log(lambda: [line for w, names in wrappers.items() for line in _report(w, names, plans[w])])
