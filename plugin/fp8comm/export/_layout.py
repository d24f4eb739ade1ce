"""The tensors of a model's checkpoint, and which of them a loader can take in tiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from fp8comm._compat.transformers import Skeleton, is_pretrained_model
from fp8comm.export._conversions import Conversion, record
from fp8comm.export._state import Entry, parent_of

SCALES = "_scale_inv"


@dataclass(frozen=True)
class Layout:
    conversions: list[Conversion]
    # For a tensor of the model that cannot be in FP8, the reason.
    obstacles: dict[str, str]
    # None unless the model is one of transformers.
    skeleton: Skeleton | None = None
    # False if transformers can load the model only from a checkpoint that says nothing of FP8.
    takes_fp8: bool = True


# Each model's last layout, with all that it depends on. For a large mixture of experts it takes
# seconds to work out, and a trainer may export after every step.
_last: WeakKeyDictionary[nn.Module, tuple[object, Layout]] = WeakKeyDictionary()


def _obstacles(
    conversions: list[Conversion], is_loadable: Callable[[Conversion], bool]
) -> dict[str, str]:
    obstacles: dict[str, str] = {}
    for conversion in conversions:
        if not conversion.keeps_tiles():
            obstacles |= dict.fromkeys(conversion.sources, "partial_tiles")
        elif not is_loadable(conversion):
            obstacles |= dict.fromkeys(conversion.sources, "loader")
    return obstacles


def _saved_names(operation: str, skeleton: Skeleton, state: Mapping[str, Entry]) -> list[str]:
    """Leaves out what the loader ties to another weight, or makes by itself."""
    for name, entry in state.items():
        if skeleton.shapes.get(name, entry.tensor.shape) != entry.tensor.shape:
            raise ValueError(
                f"{operation}: {name} has shape {list(entry.tensor.shape)}, but the model's config "
                f"gives it {list(skeleton.shapes[name])}"
            )

    def is_tied(name: str) -> bool:
        source = state.get(skeleton.tied.get(name, ""))
        return source is not None and source.tensor is state[name].tensor

    return [name for name in state if name not in skeleton.unsaved and not is_tied(name)]


def _of_transformers(operation: str, model: nn.Module, state: Mapping[str, Entry]) -> Layout:
    skeleton = Skeleton(operation, model)
    names = _saved_names(operation, skeleton, state)
    conversions = record({name: state[name].tensor.shape for name in names}, skeleton.convert)
    destination = skeleton.destinations()
    known = [c for c in conversions if c.sources.keys() <= skeleton.shapes.keys()]
    if destination is None or any(
        destination(n) not in c.sources for c in known for n in c.targets
    ):
        return Layout(conversions, dict.fromkeys(state, "loader"), skeleton, takes_fp8=False)

    def is_loadable(conversion: Conversion) -> bool:
        """A GPU's loader needs an FP8 module for it, and a CPU's must find its scales."""
        return all(skeleton.is_replaced(parent_of(name)) for name in conversion.sources) and all(
            name.endswith(".weight") and destination(name + SCALES) in conversion.sources
            for name in conversion.targets
        )

    return Layout(conversions, _obstacles(conversions, is_loadable), skeleton)


def layout_of(operation: str, model: Any, state: Mapping[str, Entry]) -> Layout:  # noqa: ANN401
    """`model` has no wrapper around it."""
    shapes = {name: entry.tensor.shape for name, entry in state.items()}
    if not is_pretrained_model(model):
        conversions = record(shapes, dict)
        return Layout(conversions, _obstacles(conversions, lambda _: True))
    last_names = {id(entry.tensor): name for name, entry in state.items()}
    ties = [last_names[id(entry.tensor)] for entry in state.values()]
    key = (model.config.to_json_string(use_diff=False), shapes, ties)
    if model not in _last or _last[model][0] != key:
        _last[model] = key, _of_transformers(operation, model, state)
    return _last[model][1]
