"""Switches a group's modules between their sharded and their unsharded parameters."""

from __future__ import annotations

import torch
from torch import nn

from fp8comm._compat.fsdp.group import Group


class ParameterSwap:
    """Registers a group's unsharded or sharded parameters, as FSDP2 does but in less time.

    It serves one set of unsharded parameters, whose memory is `outputs`.
    """

    def __init__(self, group: Group, outputs: list[torch.Tensor]) -> None:
        self.outputs, self._inner = outputs, group.inner
        layouts = type(group.inner._sharded_state)
        self._sharded, self._unsharded = layouts.SHARDED, layouts.UNSHARDED
        self._rows = [
            (
                inner,
                inner._unsharded_param,
                [t.untyped_storage() for t in (output, *inner._unsharded_inner_tensors)],
                view.holders,
            )
            for inner, output, view in zip(
                group.inner.fsdp_params, outputs, group.parameters, strict=True
            )
        ]
        # A module with a __setattr__ of its own, such as an RNN, must be told of each swap.
        self._is_plain = all(
            type(module).__setattr__ is nn.Module.__setattr__
            for view in group.parameters
            for module, _ in view.holders
        )

    def to_unsharded(self) -> None:
        if not self._is_plain:
            self._inner._to_unsharded()
            return
        state = self._inner._sharded_state = self._unsharded
        for inner, unsharded, _, holders in self._rows:
            if inner.sharded_param.requires_grad is not unsharded.requires_grad:
                unsharded.requires_grad_(not unsharded.requires_grad)
            for module, name in holders:
                module._parameters[name] = unsharded
            inner.sharded_state = state

    def to_sharded(self) -> bool:
        """Returns False, and does nothing, in the cases that it leaves to FSDP2."""
        if not self._is_plain or self._inner._sharded_state is not self._unsharded:
            return False
        state = self._inner._sharded_state = self._sharded
        for inner, _, storages, holders in self._rows:
            for module, name in holders:
                module._parameters[name] = inner.sharded_param
            if not getattr(inner, "keep_unsharded_storage", False):
                for storage in storages:
                    storage.resize_(0)
            inner.sharded_state = state
        return True
