from collections.abc import Iterable

from torch import nn

from fp8comm._arguments import check_device
from fp8comm._enabling import log, optional_recipe
from fp8comm._recipe import Recipe
from fp8comm.fsdp import _report, _setters
from fp8comm.fsdp._gradients import GradientScatter
from fp8comm.fsdp._unit import Member, Unit, class_name, units_of
from fp8comm.fsdp._weights import WeightGather, check_replaceable


def _special(gather: object) -> list[Member]:
    return gather.special() if isinstance(gather, WeightGather) else []


def _check(unit: Unit, gather: WeightGather | None, grads: bool) -> None:
    group = unit.group
    if group.is_running:
        raise RuntimeError(
            f"fsdp.enable: {unit.name} is in its forward or backward; call it between steps, "
            "and after a step that raised call the root's reset_iter_state() first (PyTorch 2.13+)"
        )
    if gather or grads:
        check_device(f"fsdp.enable: {unit.name}", group.device)
    group.check_setters(weights=gather is not None, grads=grads)
    check_replaceable(_special(gather) + _special(group.gather))


def enable(
    model: nn.Module,
    *,
    weights: Recipe | str | None = "block",
    grads: Recipe | str | None = "block",
    exempt: Iterable[str] = (),
) -> None:
    """Makes every FSDP2 unit in `model` gather its weights and reduce its gradients in FP8.

    Call it after fully_shard and between steps, alike on every rank. It reshards the units, and
    replaces what an earlier call set for them. Sharded parameters stay as they are.

    weights, grads: a recipe, or None to give that direction back to PyTorch.
    exempt: fnmatchcase patterns for the names, within `model`, of parameters to send unquantized.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fsdp.enable: model is a {type(model).__name__}; it takes an nn.Module")
    weights = optional_recipe("fsdp.enable", "weights", weights)
    grads = optional_recipe("fsdp.enable", "grads", grads)
    if weights and weights.stochastic:
        raise ValueError(
            "fsdp.enable: weights is stochastic, so backward would not see the weights that "
            "forward saw; only grads takes that"
        )
    units = units_of(model, exempt)
    gathers = [WeightGather(unit, weights) if weights else None for unit in units]
    for unit, gather in zip(units, gathers, strict=True):
        _check(unit, gather, grads is not None)

    for unit, gather in zip(units, gathers, strict=True):
        group = unit.group
        # Weights that are already unsharded would outlive the change.
        group.reshard()
        if gather or group.gather:
            for parameter in group.parameters:
                parameter.invalidate_saved()
        for member in _special(group.gather):
            member.parameter.forget_unsharded(member.name)
        group.hook(gather, GradientScatter(unit, grads) if grads else None)
        for module in group.modules:
            _setters.guard(module, weights is not None, grads is not None)
    log(lambda: _report.report(class_name(model), units, weights, grads))
