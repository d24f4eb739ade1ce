"""Which of a unit's weights keep_fp8 keeps, and the tensors that their modules then see."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from fp8comm import _C
from fp8comm._arguments import WIDE
from fp8comm._compat import torchao
from fp8comm._kept import matmuls
from fp8comm._kept.weight import KeptWeight
from fp8comm._policy import EXEMPT, SUBCLASS
from fp8comm._recipe import Recipe, code_dtype, format_name, scale_dtype, scale_shape
from fp8comm._routing import RecipeChoice
from fp8comm.fsdp._unit import Member, Unit


def check_recipe(operation: str, choice: RecipeChoice | None, keep_fp8: bool | list[str]) -> None:
    if not keep_fp8 or (choice and choice.is_auto):
        return
    if choice is None or choice.kept.dtype != torch.float8_e4m3fn:
        given = format_name(choice.kept) if choice else None
        raise ValueError(f"{operation}: weights is {given}; keep_fp8 takes 'auto' or e4m3")
    if keep_fp8 is True and choice.kept.scaling != "tile":
        raise ValueError(
            f"{operation}: weights has '{choice.kept.scaling}' scales, with which no linear "
            "multiplies in FP8; keep_fp8=True takes 'auto' or 'tile'"
        )


def _recipe(choice: RecipeChoice) -> Recipe:
    return Recipe("tile") if choice.is_auto else choice.kept


def _plain_linears(member: Member) -> list[nn.Module]:
    """Those of its holders that pass it to F.linear."""
    # It imports DTensor, which takes a while and which FSDP2 has done by now.
    from fp8comm._kept.tensor_parallel import has_plain_forward

    return [
        module
        for module, name in member.parameter.holders
        if name == "weight"
        and has_plain_forward(module)
        # nn.MultiheadAttention never calls its layer of this class.
        and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    ]


def _is_linear(member: Member) -> bool:
    holders = member.parameter.holders
    return any(isinstance(module, nn.Linear) and name == "weight" for module, name in holders)


def _matmul_obstacle(unit: Unit, member: Member, choice: RecipeChoice) -> str:
    """Why its modules would not multiply in FP8 by themselves, or ""."""
    parameter = member.parameter
    if len(_plain_linears(member)) < len(parameter.holders):
        return "module"
    # Ranks with unequal parts of a weight could otherwise decide differently.
    if parameter.is_split_unevenly:
        return "shape"
    return matmuls.obstacle(parameter.shape, _recipe(choice).scaling, unit.group.device)


def _obstacle(unit: Unit, member: Member, choice: RecipeChoice) -> str:
    """Why a weight that keep_fp8 asks for is not kept, or ""."""
    parameter, verdict = member.parameter, member.verdict.weight
    is_named = member.keep == "named"
    obstacles = {
        verdict: verdict in (EXEMPT, SUBCLASS) or (verdict and not is_named),
        "replicated": not unit.group.is_sharded,
        "vector": len(parameter.shape) < 2 or member.is_empty,
        "dtype": parameter.master.dtype not in WIDE or parameter.unsharded_dtype not in WIDE,
        "torchao": any(torchao.is_linear(module) for module, _ in parameter.holders),
        # FSDP2's own regather knows only wide values.
        "post_forward_regather": unit.group.reshards_to_fewer_ranks,
    }
    found = next((reason for reason, applies in obstacles.items() if applies), "")
    return found or ("" if is_named else _matmul_obstacle(unit, member, choice))


def outcome(unit: Unit, member: Member, choice: RecipeChoice) -> str:
    """What the log says of a weight that keep_fp8 asks for."""
    if reason := _obstacle(unit, member, choice):
        return f"not kept in FP8 ({reason})"
    if not _plain_linears(member):
        return "kept in FP8"
    reason = matmuls.obstacle(member.parameter.shape, _recipe(choice).scaling, unit.group.device)
    return (
        f"kept in FP8, which F.linear decodes ({reason})"
        if reason
        else "kept and multiplied in FP8"
    )


def is_asked(member: Member) -> bool:
    return member.keep == "named" or (member.keep == "linear" and _is_linear(member))


def is_kept(unit: Unit, member: Member, choice: RecipeChoice) -> bool:
    return is_asked(member) and not _obstacle(unit, member, choice)


def choice_for(unit: Unit, choice: RecipeChoice) -> RecipeChoice:
    """A unit has one recipe for all that it hands over in FP8, and keep_fp8 comes first."""
    keeps = any(is_kept(unit, member, choice) for member in unit.members)
    return replace(choice, kept=_recipe(choice)) if keeps else choice


def set_parallel_forwards(members: Iterable[Member], wanted: bool) -> None:
    """Gives the tensor-parallel linears of kept weights their own forward, or takes it away."""
    from fp8comm._kept.tensor_parallel import attach, detach

    for member in members:
        for module in _plain_linears(member) if member.parameter.is_dtensor else ():
            (attach if wanted else detach)(module)


def _reusable(member: Member, recipe: Recipe) -> KeptWeight | None:
    """Its unsharded parameter, if exact has put back one that still fits."""
    weight, parameter = member.parameter.unsharded_local, member.parameter
    if not isinstance(weight, KeptWeight):
        return None
    wanted = parameter.unsharded_dtype, recipe.scaling, recipe.pow2
    return weight if (weight.dtype, weight.scaling, weight.pow2) == wanted else None


def make_outputs(unit: Unit, member: Member, recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes the unsharded parameter, and returns the memory of its codes and of its scales.

    Each unshard rewrites both in place, so what autograd has saved never pairs one unshard's codes
    with another's scales.
    """
    parameter, shape = member.parameter, member.parameter.shape
    if (earlier := _reusable(member, recipe)) is not None:
        return parameter.output(code_dtype(recipe), unit.ranks), earlier.scale
    parameter.forget_unsharded(member.name)
    scale = torch.empty(
        scale_shape(shape, recipe), dtype=scale_dtype(recipe), device=unit.group.device
    )

    def weight(memory: torch.Tensor) -> torch.Tensor:
        codes = memory[: shape.numel()].view(shape).detach()
        group = unit.group.process_group.group_name
        return KeptWeight(
            codes, scale, parameter.unsharded_dtype, recipe.scaling, recipe.pow2, group
        )

    codes = parameter.output(code_dtype(recipe), unit.ranks, weight)
    rows, columns, _ = _C.SCALE_GROUPS[recipe.scaling]
    # Scales of short runs are 3% of the codes, which is too much to hold for a whole model.
    if rows == 1 and columns:
        parameter.free_on_reshard(scale)
    return codes, scale
