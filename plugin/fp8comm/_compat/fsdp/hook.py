"""The base of the hooks, which override methods of an FSDP2 group on the group's own instance."""

from __future__ import annotations

from typing import ClassVar

from torch._subclasses.fake_tensor import FakeTensor

from fp8comm._compat.fsdp.group import Group


class Hook:
    overrides: ClassVar[tuple[str, ...]]

    def __init__(self, group: Group) -> None:
        self._group, self._inner, self._stock = group, group.inner, type(group.inner)

    def install(self) -> None:
        for name in self.overrides:
            if hasattr(self._stock, name):
                setattr(self._inner, name, getattr(self, name))

    def _is_fake(self) -> bool:
        """Under FakeTensorMode there is no memory to cast, so FSDP2 runs as it would alone."""
        return type(self._inner.fsdp_params[0]._sharded_param_data) is FakeTensor
