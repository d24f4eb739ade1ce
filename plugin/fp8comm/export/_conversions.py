"""How a model's tensors become a checkpoint's: renamed, split, or joined.

A library converts a whole state at once. Here it does so on the meta device while its calls are
recorded, and they are later repeated for a few tensors at a time, and for their scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fp8comm.export._tiles import grid_of, has_whole_tiles

State = dict[str, torch.Tensor]

# These keep neighbours together and name no length, so they suit a grid of scales as well.
_BLOCK_MOVES = {"cat", "chunk", "clone", "contiguous", "squeeze", "stack", "transpose", "unbind"}


class _Call(NamedTuple):
    function: Callable[..., object]
    args: list[object]
    kwargs: dict[str, object]
    results: list[torch.Tensor]


# With a call for each expert of each layer, PyTorch's trees would take seconds.
def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for x in value for t in _tensors_in(x)] if isinstance(value, list | tuple) else []


def _replaced(value: object, tensors: Mapping[int, torch.Tensor]) -> object:
    """A copy of an argument, with other tensors for those whose ids are given."""
    if isinstance(value, torch.Tensor):
        return tensors.get(id(value), value)
    if isinstance(value, list | tuple) and _tensors_in(value):
        return [_replaced(x, tensors) for x in value]
    return value


@dataclass(eq=False)
class Conversion:
    """Some of the model's tensors, and the checkpoint's that they make. All are on meta."""

    sources: State
    targets: State = field(default_factory=dict)
    calls: list[_Call] = field(default_factory=list)

    def apply(self, state: Mapping[str, torch.Tensor]) -> State:
        values = {id(source): state[name] for name, source in self.sources.items()}
        for function, args, kwargs, results in self.calls:
            made = function(
                *(_replaced(value, values) for value in args),
                **{key: _replaced(value, values) for key, value in kwargs.items()},
            )
            values.update(zip(map(id, results), _tensors_in(made), strict=True))
        return {name: values[id(target)].contiguous() for name, target in self.targets.items()}

    def keeps_tiles(self) -> bool:
        """Whether its sources consist of whole tiles, each of which stays a tile."""
        tensors = (*self.sources.values(), *self.targets.values())
        if not all(has_whole_tiles(tensor.shape) for tensor in tensors):
            return False
        if not self.calls:
            return True
        if any(call.function.__name__ not in _BLOCK_MOVES for call in self.calls):
            return False
        grids = self.apply(
            {name: t.new_empty(grid_of(t.shape)) for name, t in self.sources.items()}
        )
        return all(list(grids[name].shape) == grid_of(t.shape) for name, t in self.targets.items())


class _Recorder(TorchFunctionMode):
    def __init__(self, state: State) -> None:
        super().__init__()
        # By a tensor's id. The conversions keep the tensors alive.
        self.owners = {id(tensor): Conversion({name: tensor}) for name, tensor in state.items()}

    def _merge(self, owner: Conversion, other: Conversion) -> None:
        owner.sources |= other.sources
        owner.calls += other.calls
        for tensor in _tensors_in([*other.sources.values(), *(c.results for c in other.calls)]):
            self.owners[id(tensor)] = owner

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = [id(t) for t in _tensors_in([*args, *kwargs.values()]) if id(t) in self.owners]
        if inputs and (results := _tensors_in(result)):
            owner, *others = dict.fromkeys(self.owners[key] for key in inputs)
            for other in others:
                self._merge(owner, other)
            if func.__name__ == "squeeze" and len(args) == 1 and not kwargs:
                # Repeated as it is, it would also drop a side of a grid that is one tile long.
                (tensor,) = _tensors_in(args)
                args = tensor, [dim for dim, length in enumerate(tensor.shape) if length == 1]
            # The caller may go on to change its lists, so they are copied.
            named = {key: _replaced(value, {}) for key, value in kwargs.items()}
            owner.calls.append(_Call(func, [_replaced(x, {}) for x in args], named, results))
            self.owners.update(dict.fromkeys(map(id, results), owner))
        return result


def record(shapes: Mapping[str, torch.Size], convert: Callable[[State], State]) -> list[Conversion]:
    """What `convert` does to a state with these shapes, in independent parts."""
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with _Recorder(state) as recorder:
        converted = convert(dict(state))
    for name, tensor in converted.items():
        recorder.owners[id(tensor)].targets[name] = tensor
    return list(dict.fromkeys(recorder.owners[id(tensor)] for tensor in state.values()))
