"""Enables each wrapped model ahead of its first forward, and says so if there is none."""

import atexit
import os
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from _fp8comm_entry import VARIABLE
from fp8comm._compat import observers
from fp8comm._compat.fsdp.versions import naming_versions
from fp8comm._enable import Request, check_patterns, matches, prepare, warn
from fp8comm._wrapped import FSDP1_ADVICE, Wrapped
from fp8comm.ddp._hook import installed
from fp8comm.fsdp._unit import class_name


def _refuse_second_hook(wrapper: DistributedDataParallel) -> None:
    if installed(wrapper):
        raise RuntimeError(
            f"{VARIABLE}: DDP takes one communication hook, and this model already has fp8comm's; "
            "register yours before its first forward, or unset the variable"
        )


class Watcher:
    def __init__(self, request: Request) -> None:
        self._request = request
        # The patterns that no model has matched so far. A later model need not match the others.
        self._unmatched = request.patterns()
        # The wrapped modules that it has dealt with, so that each is reported once.
        self._seen: WeakSet[nn.Module] = WeakSet()
        # Whether the user has heard either of a model, or that there is none.
        self._has_reported = False
        self._has_refused_fsdp1 = False
        # By process, since a fork copies this object.
        self._ranks: dict[int, int] = {}

    def start(self) -> None:
        observers.before_first_forward(self._enable_around)
        observers.before_comm_hook(_refuse_second_hook)
        observers.on_fsdp1(self._refuse_fsdp1)
        observers.on_default_group(lambda rank: self._ranks.update({os.getpid(): rank}))
        # A long job should not have to end for its user to learn of it.
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._at_exit)

    def _enable_around(self, module: nn.Module) -> None:
        """Enables the model of which `module`, a wrapped one, is a part."""
        if module in self._seen:
            return
        self._has_reported = True
        # Only the whole model tells which weights are its head, and what they are called.
        for model in [*observers.running_modules(), module]:
            with naming_versions():
                wrapped = Wrapped.find(model)
            if module in wrapped.paths or any(r.wrapper is module for r in wrapped.replicas):
                break
        if not wrapped.is_empty:
            # Frameworks start with a validation, but what is made here must serve training too.
            with torch.inference_mode(False), naming_versions():
                self._enable(model, wrapped)
        self._seen.update(r.wrapper for r in wrapped.replicas if r.wrapper is not None)
        self._seen.update(module for group in wrapped.groups for module in group.modules)

    def _enable(self, model: nn.Module, wrapped: Wrapped) -> None:
        try:
            changes = prepare(model, wrapped, self._request, keep_earlier=True)
        except ValueError as refusal:
            # The program runs on stock PyTorch, and so must still run.
            warn(f"{VARIABLE}: nothing of {class_name(model)} will be compressed: {refusal}")
            return
        names = wrapped.names()
        if changes:
            check_patterns(VARIABLE, self._unmatched, names, wrapped.spans_the_job())
        self._unmatched = [entry for entry in self._unmatched if not matches(entry[1], names)]
        for change in changes:
            change()

    def _refuse_fsdp1(self) -> None:
        if not self._has_refused_fsdp1:
            self._has_refused_fsdp1 = self._has_reported = True
            warn(f"{VARIABLE}: nothing under FSDP1 will be compressed: {FSDP1_ADVICE}")

    def _report_nothing(self) -> None:
        if not self._has_reported and self._ranks.get(os.getpid(), 0) == 0:
            self._has_reported = True
            warn(
                f"{VARIABLE}: nothing has been compressed, since no model has trained under "
                "fully_shard, replicate() or DistributedDataParallel"
            )

    def _after_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._report_nothing()

    def _at_exit(self) -> None:
        # Launchers and the workers of a DataLoader inherit the variable, and do neither.
        if os.getpid() in self._ranks or observers.has_used_autograd():
            self._report_nothing()
