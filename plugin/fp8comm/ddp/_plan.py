"""How each parameter's gradient travels."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from fp8comm import _C
from fp8comm._enabling import Wide
from fp8comm._recipe import Recipe, native


class Item(NamedTuple):
    recipe: _C.Recipe | None
    fallback: str
    # Where its scale groups need another shape than the parameter's.
    shape: list[int] | None


class Plan:
    """It goes by parameter, since DDP deals them into new buckets after the first step."""

    def __init__(
        self, recipe: Recipe, exempt: Collection[torch.Tensor], sparse: Collection[torch.Tensor]
    ) -> None:
        self.recipe, self._exempt, self._sparse = recipe, exempt, sparse
        self._uses_rows = recipe.scaling in ("row", "tile")
        self._items: dict[torch.Tensor, Item] = {}

    def _shape(self, parameter: torch.Tensor) -> list[int]:
        """That over which an all-reduce forms its groups."""
        if parameter.dim() < 2:
            return [parameter.numel()]
        if not self._uses_rows:
            return [1, parameter.numel()]
        if parameter.is_contiguous():
            return list(parameter.shape)
        # A bucket holds a gradient in its parameter's memory format.
        return [parameter.shape[dim] for dim in parameter.dim_order()]

    def route(self, parameter: torch.Tensor) -> _C.Route | Wide:
        wide, exempt = torch.float32, parameter in self._exempt
        if parameter in self._sparse and not exempt:
            return Wide("sparse", parameter.nbytes, parameter.nbytes)
        described = _C.Parameter("", self._shape(parameter), 0, wide, wide, exempt=exempt)
        return _C.gradient_route(described, parameter.dtype, native(self.recipe))

    def item(self, parameter: torch.Tensor) -> Item:
        item = self._items.get(parameter)
        if item is None:
            route = self.route(parameter)
            quantized = route.original_bytes and not route.fallback
            permuted = self._uses_rows and not parameter.is_contiguous()
            item = self._items[parameter] = Item(
                native(self.recipe) if quantized else None,
                route.fallback,
                self._shape(parameter) if permuted else None,
            )
        return item
