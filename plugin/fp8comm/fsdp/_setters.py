"""Refuses the setters of FSDPModule that would replace what fp8comm has replaced."""

from functools import partial

from torch import nn

from fp8comm._compat.fsdp.group import conflict

# The directions that each replaces. Every other setter acts as it does without fp8comm.
REFUSED = {
    "set_custom_all_gather": ("weights",),
    "set_custom_reduce_scatter": ("grads",),
    "set_allocate_memory_from_process_group_for_comm": ("weights", "grads"),
    "set_symm_mem_for_comm": ("weights", "grads"),
}


def _refuse(setter: str, direction: str, *args: object, **kwargs: object) -> None:
    raise conflict(setter, direction)


def _refuse_unless_off(module: nn.Module, setter: str, direction: str, enable: bool) -> None:
    if enable:
        raise conflict(setter, direction)
    getattr(type(module), setter)(module, enable)


def guard(module: nn.Module, weights: bool, grads: bool) -> None:
    """Overrides on `module` the setters that conflict with FP8, and restores the others."""
    in_fp8 = {"weights": weights, "grads": grads}
    for setter, directions in REFUSED.items():
        vars(module).pop(setter, None)
        direction = next(filter(in_fp8.get, directions), None)
        if direction is None or not hasattr(module, setter):
            continue
        if setter == "set_allocate_memory_from_process_group_for_comm":
            vars(module)[setter] = partial(_refuse_unless_off, module, setter, direction)
        else:
            vars(module)[setter] = partial(_refuse, setter, direction)
