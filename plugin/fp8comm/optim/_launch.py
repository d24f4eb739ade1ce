"""One call of the kernel: the parameters of one group on one device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.graph import increment_version

from fp8comm import _C
from fp8comm._compat.dtensor import PLAIN, unwrapped_local
from fp8comm._compat.tracing import is_fake
from fp8comm.optim import _options
from fp8comm.optim._moments import Moments, Operands
from fp8comm.optim._shards import dense, is_wrapper, local_gradient


def refuse_capture(device: torch.device, fake: bool) -> None:
    if device.type == "cuda" and not fake and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "AdamW: step() cannot be captured in a CUDA graph, since each replay would repeat "
            "the same step number and rate; call it outside the graph"
        )


class Launch:
    """No value is changed before run(), but for the rounding of a first moment that was written."""

    def __init__(self, group: Mapping[str, Any], device: torch.device, fake: bool) -> None:
        refuse_capture(device, fake)
        self._numbers = _options.numbers("AdamW", group)
        self._amsgrad, self._maximize = bool(group["amsgrad"]), bool(group["maximize"])
        self._is_fake = fake
        self._shards: list[torch.Tensor] = []
        self._gradients: list[torch.Tensor] = []
        self._operands: list[Operands] = []
        self._steps: list[torch.Tensor] = []
        self._subclassed: list[torch.Tensor] = []
        self._wrappers: list[tuple[torch.Tensor, torch.Tensor, Operands, torch.Tensor]] = []

    def add(
        self, parameter: torch.Tensor, gradient: torch.Tensor, moments: Moments, step: torch.Tensor
    ) -> None:
        if gradient.layout is not torch.strided:
            raise TypeError(
                f"AdamW: a gradient of shape {list(parameter.shape)} is {gradient.layout}; "
                "it takes dense ones, and torch.optim.SparseAdam takes sparse ones"
            )
        operands, view = moments.operands, moments.square_view
        if operands is None or (view is not None and view.was_written()):
            operands = moments.narrow()
        if self._amsgrad and not moments.has_max:
            raise ValueError("AdamW: amsgrad was turned on after a parameter's first step")
        shard = parameter
        if type(parameter) not in PLAIN or type(gradient) not in PLAIN:
            self._subclassed.append(parameter)
            shard, gradient = unwrapped_local(parameter), local_gradient(parameter, gradient)
            if type(shard) not in PLAIN or type(gradient) not in PLAIN:
                if is_fake(gradient) and not self._is_fake:
                    raise TypeError(
                        f"AdamW: a real parameter of shape {list(parameter.shape)} has a fake "
                        "gradient; make the model under FakeTensorMode too"
                    )
                if is_wrapper(shard) or is_wrapper(gradient):
                    self._wrappers.append((shard, gradient, operands, step))
                    return
        self._shards.append(shard)
        self._gradients.append(gradient)
        self._operands.append(operands)
        self._steps.append(step)

    def run(self) -> None:
        if self._shards:
            self._call(self._shards, self._gradients, self._operands, self._steps)
        # One at a time, since a whole model may be wrapped, and each takes a copy.
        for shard, gradient, operands, step in self._wrappers:
            updated = dense(shard)
            self._call([updated], [dense(gradient)], [operands], [step])
            if updated is not shard:
                shard.copy_(updated)
        increment_version(self._shards + self._subclassed)

    def _call(
        self,
        shards: list[torch.Tensor],
        gradients: list[torch.Tensor],
        operands: list[Operands],
        steps: list[torch.Tensor],
    ) -> None:
        # Fake tensors have no values to update.
        if self._is_fake:
            for step in steps:
                step.add_(1)
            return
        firsts, scales, squares, max_squares = zip(*operands, strict=True)
        _C.adamw_step(
            shards,
            gradients,
            firsts,
            scales,
            squares,
            max_squares if self._amsgrad else [],
            steps,
            **self._numbers,
            maximize=self._maximize,
        )
