"""The random numbers that round a model's gradients.

Other stochastic calls each take a key from this rank's generator. Gradients cannot: the ranks of a
tensor-parallel group may have different seeds, and their copies of a weight must round alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from fp8comm import _C
from fp8comm._compat.autograd import current_backward


class GradientRng:
    """One for a model. Each backward takes one key, and its reductions are numbered from that.

    tensor_parallel: groups whose ranks take the key of their first, in the same order on all ranks.
    data_parallel_size: how many ranks average the gradients.
    """

    def __init__(
        self, tensor_parallel: Iterable[dist.ProcessGroup], data_parallel_size: int
    ) -> None:
        self._groups = [group for group in dict.fromkeys(tensor_parallel) if group.size() > 1]
        # Ranks in no known group may hold copies too, and only a count is sure to be alike there.
        self._follows_generator = bool(self._groups) or data_parallel_size == dist.get_world_size()
        self._key = torch.zeros((), dtype=torch.int64, device="cpu")
        self._reductions = 0
        self._backward: int | None = None

    def _next_key(self, device: torch.device) -> torch.Tensor:
        key: torch.Tensor = _C.draw_rng_key(device)
        if self._groups and key.device != device:
            # Unlike a copy, this does not wait for the GPU.
            key = torch.full((), int(key), dtype=torch.int64, device=device)
        for group in self._groups:
            dist.broadcast(key, group=group, group_src=0)
        return key

    @contextmanager
    def reduction(self, device: torch.device) -> Iterator[None]:
        """Holds one stochastic reduction, on the current stream."""
        backward = current_backward()
        if self._follows_generator and (backward is None or backward != self._backward):
            self._key, self._reductions, self._backward = self._next_key(device), 0, backward
        _C.fix_rng_key(self._key, self._reductions)
        try:
            yield
        finally:
            _C.fix_rng_key(None, 0)
        self._reductions += 1
