"""The random numbers that round a model's gradients.

Other stochastic calls each take a key from this rank's generator. Gradients cannot: the ranks of a
tensor-parallel group may have different seeds, and their copies of a weight must round alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from fp8comm import _C
from fp8comm._compat.autograd import current_backward
from fp8comm._recipe import Recipe

_SEED_STRIDE = 0x9E3779B97F4A7C15
# A key on the GPU is added to the kernels' counters, which have 32 bits.
_REPLAY_STRIDE = _SEED_STRIDE >> 32
# The counts that CUDA graphs advance. A graph may outlive the GradientRng that it captured.
_counts_in_graphs: set[torch.Tensor] = set()


def drawing_apart(recipe: Recipe, index: int) -> Recipe:
    """The recipe for one of several groups that have the same key, but should not draw alike."""
    return replace(recipe, seed=(recipe.seed + index * _SEED_STRIDE) % 2**64)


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
        self._key = self._zero = torch.zeros((), dtype=torch.int64, device="cpu")
        # If it does not follow the generator: by GPU, a count of the backwards that graphs replay.
        self._replays: dict[torch.device, torch.Tensor] = {}
        # For a key on the GPU: the stream that wrote it, and an event after that write.
        self._written: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None
        self._reductions = 0
        self._backward: int | None = None

    def _drawn_key(self, device: torch.device) -> torch.Tensor:
        key: torch.Tensor = _C.draw_rng_key(device)
        if self._groups and key.device != device:
            # Unlike a copy, this does not wait for the GPU.
            key = torch.full((), int(key), dtype=torch.int64, device=device)
        for group in self._groups:
            dist.broadcast(key, group=group, group_src=0)
        return key

    def _counted_key(self, device: torch.device) -> torch.Tensor:
        """The count of reductions sets the draws apart, except between the replays of a graph."""
        if _C.capture_id(device) is None:
            if device.type == "cuda" and device not in self._replays:
                self._replays[device] = torch.zeros((), dtype=torch.int64, device=device)
            return self._zero
        if device not in self._replays:
            raise RuntimeError(
                "enable: with stochastic gradients, this model must run one backward between "
                "enable and the capture of a CUDA graph"
            )
        _counts_in_graphs.add(self._replays[device])
        return self._replays[device].add_(1) * _REPLAY_STRIDE

    def _take_key(self, device: torch.device) -> None:
        if self._follows_generator:
            self._key, self._reductions = self._drawn_key(device), 0
        else:
            self._key = self._counted_key(device)
        self._written = None
        if self._key.is_cuda:
            stream = torch.cuda.current_stream(device)
            self._written = stream, stream.record_event()

    def _lend_key(self) -> None:
        """Lets the current stream read it. HSDP has a stream for each of its two reductions."""
        if self._written is None:
            return
        writer, written = self._written
        reader = torch.cuda.current_stream(self._key.device)
        if reader != writer:
            reader.wait_event(written)
            self._key.record_stream(reader)

    @contextmanager
    def reduction(self, device: torch.device) -> Iterator[None]:
        """Holds one stochastic reduction, on the current stream."""
        backward = current_backward()
        if backward is None or backward != self._backward:
            self._take_key(device)
            self._backward = backward
        self._lend_key()
        _C.fix_rng_key(self._key, self._reductions)
        try:
            yield
        finally:
            _C.fix_rng_key(None, 0)
        self._reductions += 1
