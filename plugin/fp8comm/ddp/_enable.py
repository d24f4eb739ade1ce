from collections.abc import Callable, Iterable
from functools import partial
from weakref import WeakSet

import torch
from torch import nn

from fp8comm import _log, _names, _policy, _topology
from fp8comm._arguments import check_device
from fp8comm._compat import ddp
from fp8comm._compat.replicate import Replicated
from fp8comm._recipe import Recipe
from fp8comm._routing import RecipeChoice, as_choice
from fp8comm.ddp import _hook, _tally
from fp8comm.ddp._plan import Plan
from fp8comm.ddp._replica import Replica, replicas_of

# The modules of the replicas that a call has covered, even if it gave them no hook.
_covered: WeakSet[nn.Module] = WeakSet()


def _plans(
    model: nn.Module, choice: RecipeChoice | None, exempt: Iterable[str], include: Iterable[str]
) -> dict[Replica, Plan]:
    paths = _names.module_paths(model)
    replicas = replicas_of(paths)
    if not replicas:
        raise ValueError(
            f"ddp.enable: model, a {type(model).__name__}, has no DistributedDataParallel in it; "
            "wrap it first, and pass the wrapper or a module around that. For the replicate() that "
            "is built on FSDP2, call fsdp.enable"
        )
    candidates = [candidate for replica in replicas for candidate in replica.candidates.values()]
    decided = _policy.decide("ddp.enable", paths, candidates, exempt, include)
    verdicts = dict(zip(candidates, decided, strict=True))

    def plan(replica: Replica) -> Plan:
        own = {
            parameter: verdicts[candidate] for parameter, candidate in replica.candidates.items()
        }
        return Plan(choice, own, replica, replica.terms(choice))

    return {replica: plan(replica) for replica in replicas}


def _check(replica: Replica, plan: Plan) -> None:
    if not plan.needs_hook:
        return
    if (wrapper := replica.wrapper) is None:
        other = Replicated(replica.module).queued_hook_name
    else:
        check_device("ddp.enable: model", torch.device(wrapper.device_type))
        ddp.check_reducer(wrapper)
        other = None if _hook.installed(wrapper) else ddp.hook_name(wrapper)
    if other:
        raise ValueError(
            f"ddp.enable: model has the communication hook {other}, and DDP takes only one; "
            "leave out the register_comm_hook or the mixed_precision= that set it"
        )


def _install(replica: Replica, plan: Plan) -> None:
    assert replica.wrapper is not None
    if plan.items:
        _topology.connect_links(replica.group, next(iter(plan.items)).device)
    _tally.stop(replica.wrapper)
    if hook := _hook.installed(replica.wrapper):
        hook.plan = plan
    elif plan.only_counts:
        _tally.start(replica.wrapper, plan.reasons)
    elif plan.needs_hook:
        _hook.install(replica.wrapper, replica.module, plan)


def _install_when_built(module: nn.Module, plans: Callable[[], dict[Replica, Plan]]) -> None:
    """It plans anew, since the parameters may have been replaced, as by to_empty()."""
    for replica, plan in plans().items():
        if replica.module is module:
            _check(replica, plan)
            _install(replica, plan)


def _report(plans: dict[Replica, Plan]) -> list[str]:
    return [
        line
        for replica, plan in plans.items()
        for line in _log.report(f"fp8comm.ddp: {replica.class_name}", [plan.section])
    ]


def prepare(
    model: nn.Module,
    choice: RecipeChoice | None,
    exempt: Iterable[str],
    include: Iterable[str] = (),
    keep_earlier: bool = False,
) -> Callable[[], None] | None:
    """Makes every check. The function that it returns makes the change, and logs it.

    keep_earlier: leave alone what an earlier call has covered. If that is all, it returns None.
    """
    make_plans = partial(_plans, model, choice, exempt, include)
    plans = {r: p for r, p in make_plans().items() if not (keep_earlier and r.module in _covered)}
    for replica, plan in plans.items():
        _check(replica, plan)

    def apply() -> None:
        for replica, plan in plans.items():
            if replica.wrapper is None:
                later = partial(_install_when_built, replica.module, make_plans)
                Replicated(replica.module).when_built(later)
            else:
                _install(replica, plan)
            _covered.add(replica.module)
        _log.log(lambda: _report(plans))

    return apply if plans else None


def enable(
    model: nn.Module, *, grads: Recipe | str | None = "auto", exempt: Iterable[str] = ()
) -> None:
    """Makes every DistributedDataParallel in `model` average its gradients in FP8.

    That includes the one which torch.distributed._composable.replicate() builds. Call it between
    steps, alike on every rank. It replaces what an earlier call set.

    A scale group never spans two parameters. "block" and "mx" run over the flattened gradient, and
    "row" and "tile" use its shape. All follow the order of memory, so a row of a channels_last
    kernel is its input channels.

    Accumulating without no_sync costs a copy of the sum until its bucket is done, and in every
    backward a small all-reduce in which the ranks compare their sums' norms.

    The log leaves out sparse gradients, and each bucket's own header and padding.

    DDP cannot remove a hook, so after grads=None it stays, and reduces as DDP does. replicate()
    builds its DDP in the first forward, so most errors come there. A pattern that matches only what
    DDP ignores is an error.

    grads: "auto", a recipe, or None to give the reduction back to PyTorch.
    exempt: fnmatchcase patterns for the names, within `model`, of parameters to send unquantized.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"ddp.enable: model is a {type(model).__name__}; it takes an nn.Module")
    choice = as_choice("ddp.enable", "grads", grads)
    # The first forward under replicate() reads them again.
    if isinstance(exempt, Iterable) and not isinstance(exempt, str):
        exempt = tuple(exempt)
    if apply := prepare(model, choice, exempt):
        apply()
