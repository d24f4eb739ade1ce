"""Puts a unit's hooks in place, and takes them away for the length of fp8comm.exact."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import nn

from fp8comm import _groups
from fp8comm._compat.fsdp.gather_hook import GatherHook, StockGatherHook
from fp8comm._compat.fsdp.group import Group
from fp8comm._compat.fsdp.scatter_hook import ScatterHook, StockScatterHook
from fp8comm._policy import EXEMPT, SUBCLASS
from fp8comm._stats import count_fallbacks
from fp8comm.fsdp import _keep, _setters, _weights
from fp8comm.fsdp._gather import WeightGather
from fp8comm.fsdp._gradients import GradientScatter
from fp8comm.fsdp._replicas import ReplicaAllReduce
from fp8comm.fsdp._setting import Setting
from fp8comm.fsdp._unit import Unit

# Each lives as long as its FSDP2 group. The keys keep them in the same order on every rank.
_switches: WeakValueDictionary[int, HookSwitch] = WeakValueDictionary()
_numbers = itertools.count()
# The modules of each open block of fp8comm.exact, and the suspensions that end with it.
_exact_blocks: list[tuple[Collection[nn.Module], ExitStack]] = []


class Hooks:
    """The hooks that carry out a setting. Making them checks it; only install() changes FSDP2."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        unit, choice = setting.unit, setting.weights
        self.gather: WeightGather | None = None
        # A reason for each weight that FSDP2 gathers, though it was asked for in FP8.
        self._stock_reasons: list[str] = []
        # The bytes of this rank's shards of those weights, without the tensor subclasses.
        self._stock_bytes = 0
        if choice and unit.group.is_sharded:
            weights = _weights.weights_of(unit, choice)
            route = _weights.route(unit, weights, choice)
            self._stock_reasons += [SUBCLASS] * (len(unit.members) - len(weights))
            if route.is_stock:
                self._stock_reasons += route.reasons
                self._stock_bytes = _weights.whole_bytes(unit) // unit.ranks
            else:
                self.gather = WeightGather(unit, weights, choice)
        self._scatter = GradientScatter(unit, setting.grads, setting.rng) if setting.grads else None
        self._all_reduce: ReplicaAllReduce | None = None
        if setting.grads and (replicas := unit.group.replica_group):
            self._all_reduce = ReplicaAllReduce(unit, replicas, setting.grads, setting.rng)

    @property
    def weights(self) -> list[_weights.Weight]:
        return self.gather.weights if self.gather else []

    def set_parallel_forwards(self, wanted: bool) -> None:
        _keep.set_parallel_forwards((w.member for w in self.weights if w.is_kept), wanted)

    def _count_stock(self, group: dist.ProcessGroup) -> None:
        count_fallbacks(group, self._stock_reasons)
        if self._stock_bytes and group.size() > 1:
            # A regather among fewer ranks has larger shards.
            shard_bytes = self._stock_bytes * self.setting.unit.ranks // group.size()
            _groups.communicator(group).count_unquantized(shard_bytes, False)

    def install(self, in_exact: bool) -> None:
        unit = self.setting.unit
        group = unit.group
        # compress must not round, in FSDP2's own calls, what is to stay exact.
        blocks_compress = in_exact or any(
            member.verdict.gradient == EXEMPT for member in unit.members
        )
        has_exact_gradient = any(member.verdict.gradient for member in unit.members)
        group.restore_methods(GatherHook.overrides + ScatterHook.overrides)
        if self.gather:
            GatherHook(group, self.gather, self._count_stock).install()
        elif group.is_sharded and (self.setting.weights or blocks_compress):
            StockGatherHook(group, self._count_stock).install()
        if self._scatter:
            ScatterHook(group, self._scatter, self._all_reduce, has_exact_gradient).install()
        elif blocks_compress:
            StockScatterHook(group).install()


class HookSwitch:
    """A unit's setting, and the hooks that are in place."""

    def __init__(self, unit: Unit) -> None:
        self._setting = Setting(unit, None, None)
        self._installed = Hooks(self._setting)
        self._is_suspended = False

    @staticmethod
    def of(unit: Unit) -> HookSwitch:
        switch: HookSwitch | None = unit.group.attachment
        if switch is None:
            switch = unit.group.attachment = _switches[next(_numbers)] = HookSwitch(unit)
            for modules, stack in _exact_blocks:
                if switch.is_in(modules):
                    stack.enter_context(switch.suspended())
        return switch

    @property
    def unit(self) -> Unit:
        return self._setting.unit

    def is_in(self, modules: Collection[nn.Module]) -> bool:
        return any(module in modules for p in self.group.parameters for module, _ in p.holders)

    @property
    def group(self) -> Group:
        return self._setting.unit.group

    def check(self, operation: str, hooks: Hooks | None = None) -> None:
        """Raises unless the present hooks can give way to `hooks`, or to none, now."""
        if self.group.is_running:
            raise RuntimeError(
                f"{operation}: {self._setting.unit.name} is in its forward or backward; call it "
                "between steps, and after a step that raised call the root's reset_iter_state() "
                "first (PyTorch 2.13+)"
            )
        incoming = hooks.weights if hooks else []
        _weights.check_replaceable(operation, incoming + self._installed.weights)

    def set(self, hooks: Hooks) -> None:
        setting = self._setting = hooks.setting
        if not self._is_suspended:
            self._replace(hooks)
        for module in self.group.modules if self.group.is_sharded else ():
            _setters.guard(module, setting.weights is not None, setting.grads is not None)

    def _replace(self, hooks: Hooks) -> None:
        outgoing = self._installed.gather
        # Weights that are already unsharded would outlive the change.
        self.group.reshard()
        if outgoing or hooks.gather:
            self.group.invalidate_saved()
        if outgoing:
            outgoing.forget_unsharded()
        self._installed.set_parallel_forwards(False)
        hooks.install(self._is_suspended)
        hooks.set_parallel_forwards(True)
        self._installed = hooks

    @contextmanager
    def _without_fp8_weights(self) -> Iterator[None]:
        """Afterwards puts back those that keep_fp8 kept, since a backward may be yet to run."""
        before, gather = self._setting, self._installed.gather
        self.group.reshard()
        members = [weight.member for weight in self._installed.weights if weight.is_kept]
        aside = [(member, member.parameter.set_unsharded_aside(member.name)) for member in members]
        if gather:
            gather.forget_unsharded()
        try:
            yield
        finally:
            still_kept = [weight.member for weight in self._installed.weights if weight.is_kept]
            for member, put_back in aside:
                put_back()
                if self._setting is not before or member not in still_kept:
                    member.parameter.forget_unsharded(member.name)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        if self._is_suspended:
            yield
            return
        before = self._setting
        # A forward from before the block may have its backward after it, on the same weights.
        with self._without_fp8_weights(), self.group.keeping_saved_valid():
            self._is_suspended = True
            try:
                self._replace(Hooks(Setting(before.unit, None, None)))
                yield
            finally:
                self._is_suspended = False
                self.group.end_failed_forward()
                self._replace(Hooks(self._setting))
        if self._setting is not before:
            self.group.invalidate_saved()


@contextmanager
def suspended(modules: Collection[nn.Module]) -> Iterator[None]:
    """Suspends every unit with a parameter in `modules`, even if its own module is not there."""
    switches = [switch for switch in _switches.values() if switch.is_in(modules)]
    for switch in switches:
        switch.check("exact")
    with ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switch.suspended())
        _exact_blocks.append(block := (modules, stack))
        stack.callback(_exact_blocks.remove, block)
        yield
