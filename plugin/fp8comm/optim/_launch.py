"""One call of the kernel: the parameters of one group on one device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.graph import increment_version

from fp8comm import _C
from fp8comm.optim import _options
from fp8comm.optim._shards import PLAIN, local, local_gradient
from fp8comm.optim._state import MAX_SQUARE, MOMENT, SCALE, SQUARE, STEP, State


class Launch:
    """Nothing is written before run()."""

    def __init__(self, group: Mapping[str, Any], device: torch.device) -> None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "AdamW: step() cannot be captured in a CUDA graph, since each replay would repeat "
                "the same step number and rate; call it outside the graph"
            )
        self._group, self._numbers = group, _options.numbers("AdamW", group)
        self._states: list[State] = []
        self._shards: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor] = []
        self._squares: list[torch.Tensor] = []
        self._max_squares: list[torch.Tensor] = []
        self._wrappers: list[torch.Tensor] = []

    def add(self, parameter: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        shard, square = parameter, state[SQUARE]
        if type(parameter) not in PLAIN:
            self._wrappers.append(parameter)
            shard, square = local(parameter), local(square)
            gradient = local_gradient(parameter, gradient)
        elif type(gradient) not in PLAIN:
            gradient = local(gradient)
        if gradient.layout is not torch.strided:
            raise TypeError(
                f"AdamW: a gradient of shape {list(parameter.shape)} is {gradient.layout}; "
                "it takes dense ones, and torch.optim.SparseAdam takes sparse ones"
            )
        if self._group["amsgrad"]:
            if MAX_SQUARE not in state:
                raise ValueError("AdamW: amsgrad was turned on after a parameter's first step")
            self._max_squares.append(local(state[MAX_SQUARE]))
        self._states.append(state)
        self._shards.append(shard)
        self._gradients.append(gradient if gradient.is_contiguous() else gradient.contiguous())
        self._squares.append(square)

    def run(self) -> None:
        group, states, shards = self._group, self._states, self._shards
        # Blocks follow the order of the indices, so that no bit depends on the memory format.
        dense = [shard if shard.is_contiguous() else shard.contiguous() for shard in shards]
        _C.adamw_step(
            dense,
            self._gradients,
            [state[MOMENT] for state in states],
            [state.get(SCALE) for state in states],
            self._squares,
            self._max_squares,
            [state[STEP] + 1 for state in states],
            **self._numbers,
            maximize=bool(group["maximize"]),
        )
        for state, shard, updated in zip(states, shards, dense, strict=True):
            state[STEP] += 1
            if updated is not shard:
                shard.copy_(updated)
        increment_version(shards + self._wrappers)
