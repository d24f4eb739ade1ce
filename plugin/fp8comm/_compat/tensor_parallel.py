"""The methods of PrepareModuleInput that a subclass has to override. It is slow to import."""

from abc import abstractmethod

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor.parallel import PrepareModuleInput


class InputStyle(PrepareModuleInput):
    @abstractmethod
    def _bound_to(self, module: nn.Module) -> "InputStyle":
        """The style that prepares the inputs of `module`."""

    @abstractmethod
    def _prepare_one(
        self, x: object, mesh: DeviceMesh, layout: Placement | None, desired: Placement | None
    ) -> object:
        """What the module gets in place of its input `x`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return PrepareModuleInput._apply(self._bound_to(module), module, device_mesh)

    def _prepare_input_arg(
        self,
        input: object,
        mesh: DeviceMesh,
        input_layout: Placement | None,
        desired_layout: Placement | None,
    ) -> object:
        return self._prepare_one(input, mesh, input_layout, desired_layout)
