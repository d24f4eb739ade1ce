from collections.abc import Callable, Iterable

from torch import nn

from fp8comm._arguments import check_device
from fp8comm._copies import peers_of
from fp8comm._gradient_rng import GradientRng
from fp8comm._log import log
from fp8comm._recipe import Recipe
from fp8comm._routing import RecipeChoice, as_choice
from fp8comm.fsdp._keep import check_recipe
from fp8comm.fsdp._report import report
from fp8comm.fsdp._setting import Setting
from fp8comm.fsdp._switch import Hooks, HookSwitch
from fp8comm.fsdp._terms import with_terms
from fp8comm.fsdp._unit import Unit, units_of


def _checked_hooks(setting: Setting) -> Hooks:
    unit, hooks = setting.unit, Hooks(setting)
    HookSwitch.of(unit).check("fsdp.enable", hooks)
    if setting.weights or setting.grads:
        check_device(f"fsdp.enable: {unit.name}", unit.group.device)
    unit.group.check_setters(weights=setting.weights is not None, grads=setting.grads is not None)
    return hooks


def _gradient_rng(units: list[Unit]) -> GradientRng:
    parts = (member.parameter.part for unit in units for member in unit.members)
    return GradientRng(
        peers_of(parts),
        max(
            u.ranks * (u.group.replica_group.size() if u.group.replica_group else 1) for u in units
        ),
    )


def choices(
    operation: str, weights: Recipe | str | None, grads: Recipe | str | None
) -> tuple[RecipeChoice | None, RecipeChoice | None]:
    for_weights = as_choice(operation, "weights", weights)
    for_grads = as_choice(operation, "grads", grads)
    if for_weights and for_weights.recipe.stochastic:
        raise ValueError(
            f"{operation}: weights is stochastic, so backward would not see the weights that "
            "forward saw; only grads takes that"
        )
    return for_weights, for_grads


def as_keep(
    operation: str, weights: RecipeChoice | None, given: bool | Iterable[str]
) -> bool | list[str]:
    """Checks the argument keep_fp8."""
    if isinstance(given, str) or not isinstance(given, bool | Iterable):
        raise TypeError(
            f"{operation}: keep_fp8 is {given!r}; it takes True, False or a list of patterns"
        )
    keep_fp8 = given if isinstance(given, bool) else list(given)
    check_recipe(operation, weights, keep_fp8)
    return keep_fp8


def prepare(
    model: nn.Module, units: list[Unit], weights: RecipeChoice | None, grads: RecipeChoice | None
) -> Callable[[], None]:
    """Makes every check. The function that it returns makes the change, and logs it."""
    rng = _gradient_rng(units) if grads and grads.recipe.stochastic else None
    settings = [Setting(unit, weights, grads, rng) for unit in with_terms(units, weights, grads)]
    checked = list(map(_checked_hooks, settings))
    for setting in settings:
        setting.connect_links()

    def apply() -> None:
        for hooks in checked:
            HookSwitch.of(hooks.setting.unit).set(hooks)
        log(lambda: report(model, settings))

    return apply


def enable(
    model: nn.Module,
    *,
    weights: Recipe | str | None = "auto",
    grads: Recipe | str | None = "auto",
    exempt: Iterable[str] = (),
    include: Iterable[str] = (),
    keep_fp8: bool | Iterable[str] = False,
) -> None:
    """Makes every FSDP2 unit in `model` gather its weights and reduce its gradients in FP8.

    Embeddings, heads, frozen tables, parameters kept in a wider dtype and the smallest weights stay
    exact. Call it after fully_shard and between steps, alike on every rank. It reshards the units,
    and replaces what an earlier call set for them. Sharded parameters stay as they are.

    `grads` also covers the all-reduce among replicas, under HSDP and FSDP2's replicate().

    A backward that needs the weights of a forward before this call fails in autograd. A call on a
    part of a model sees only that part, but keeps what an earlier call on the whole found. Modules
    that were given to fully_shard in one list form one unit: pass a module around them all. Buffers
    and `ignored_params` are left alone.

    A dry run under FakeTensorMode logs what a real one would, and then has stock FSDP2's buffers.

    A head is a weight that is tied to an embedding table, is named by `get_output_embeddings` or
    `get_classifier`, or is as wide as a table's rows, `vocab_size` or `num_labels`, unless that is
    a hidden width and it is not the last linear. The last linear is a head too if it has 16,384
    outputs or more, and more than any linear reads. A frozen weight is a table unless it is stacked
    experts, or the weight of a linear, an attention or a convolution in the shape that its module
    declares. Among the smallest weights, equal sizes are treated alike.

    With "auto" or "tensor", torchao's Float8Linear gets its weight in FP8. It gets a decoded one
    where:
    - its own config casts weights by row, to another dtype or not at all;
    - the choice is "auto", and its config rounds scales to powers of two;
    - its weight is tied to another kind of module;
    - the choice is "auto", and `keep_fp8` keeps another weight of its unit;
    - `reshard_after_forward` is an integer, which is refused with `enable_fsdp_float8_all_gather`.

    These setters of FSDPModule act as follows with FP8:
    - set_gradient_divide_factor: the fp32 sum is divided by the factor, on any backend.
    - set_custom_all_reduce: it replaces fp8comm's, and gets unquantized gradients. compress()
      covers its calls, except in a unit with an `exempt` or `pinned` gradient.
    - set_all_reduce_hook: the hook gets the decoded sum, in the reduce dtype.
    - set_unshard_in_current_stream(True): the collective runs on the current stream too, so a
      prefetch overlaps no compute.

    weights, grads: "auto", a recipe, or None to give that direction back to PyTorch.
    exempt: fnmatchcase patterns for the names, within `model`, of parameters to send unquantized.
    include: patterns for parameters to round although they would stay exact. `exempt` wins.
    keep_fp8: True hands its weight in FP8 to every nn.Linear that can then multiply in FP8, unless
        that weight stays exact. Patterns hand over the weights that they name, whatever their
        module and even if they would stay exact; see `scaled`. `exempt` wins.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fsdp.enable: model is a {type(model).__name__}; it takes an nn.Module")
    for_weights, for_grads = choices("fsdp.enable", weights, grads)
    units = units_of(model, exempt, include, as_keep("fsdp.enable", for_weights, keep_fp8))
    prepare(model, units, for_weights, for_grads)()
