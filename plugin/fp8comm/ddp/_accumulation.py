"""Keeps a gradient that was already averaged from being rounded again.

Without no_sync, DDP hands a hook the running sum of all micro-batches. Rounding that each time
would add an error of the sum's size for every one of them. So the earlier sum is taken out before
the all-reduce, and put back after it. That is right only where all ranks hold the same earlier sum.
So a rank offers only a gradient that the program has not written to, and since writes through
.data leave no trace, the ranks also compare its norm.

The host sees nothing of what happens between the replays of a CUDA graph. So a graph offers every
gradient that it finds, and the ranks compare more than a norm.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from fp8comm import _C, _groups
from fp8comm._arguments import WIDE
from fp8comm._compat import ddp, foreach
from fp8comm._compat.autograd import after_backward, current_backward, version_of


class EarlierSums(NamedTuple):
    """The gradients of one bucket that hold a sum from earlier micro-batches, and those sums."""

    gradients: list[torch.Tensor]
    sums: list[torch.Tensor]
    # Their parameters' places in a vote.
    places: list[int]
    # This rank's vote, if the bucket is the first of its backward.
    vote: torch.Tensor | None


def _is_watched(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.dim() > 1 and parameter.dtype in WIDE


def vote_bytes(parameters: Iterable[torch.Tensor]) -> int:
    """The size of the vote: the norms that the ranks all-reduce to compare their sums."""
    return 2 * torch.int32.itemsize * sum(map(_is_watched, parameters))


def _copy_of(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """A copy in the parameter's memory order, as a bucket holds it."""
    ordered = gradient.detach().permute(parameter.dim_order())
    return ordered.clone(memory_format=torch.contiguous_format).view(parameter.shape)


def _projection(tensor: torch.Tensor) -> torch.Tensor:
    """A weighted sum of about the norm's size, which also depends on signs and on order."""
    matrix = tensor.flatten(1)
    rows, columns = (
        torch.arange(1, length + 1, dtype=torch.float32, device=tensor.device).sin_()
        for length in matrix.shape
    )
    return ((matrix * columns).sum(1) * rows).sum()


class Accumulation:
    """Tracks the earlier sums of the parameters on one device."""

    def __init__(self, device: torch.device, parameters: Iterable[torch.Tensor]) -> None:
        self._device = device
        self._places = {p: i for i, p in enumerate(filter(_is_watched, parameters))}
        # The parameters whose gradient is still the earlier sum, and copies for those added to.
        self._intact: set[torch.Tensor] = set()
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        # Those gradients and their versions as the last backward left them, until the next begins.
        self._seen: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._last_bucket: int | None = None
        self._rounds = True
        # The latest backward, the capture that held it, and whether there has been any capture.
        self._backward: int | None = None
        self._capture: int | None = None
        self._has_graph = False
        # For each place, whether the ranks agree.
        self._agreed = torch.empty(0)
        for parameter in self._places:
            # DDP keeps these nodes alive, and the garbage collector cannot see through them.
            hook = partial(self._before_adding, weakref.ref(self), weakref.ref(parameter))
            get_gradient_edge(parameter).node.register_prehook(hook)

    def _follow_captures(self) -> None:
        """Starts afresh where a capture begins or ends, so that no copy crosses a graph's edge."""
        backward = current_backward()
        if backward == self._backward:
            return
        self._backward, capture = backward, _C.capture_id(self._device)
        if capture != self._capture:
            self._capture, self._has_graph = capture, True
            self._forget_all()
            if self._rounds and not ddp.has_joined():
                self._offer_all()
                after_backward(self._note_versions)

    def _forget_edited(self) -> None:
        """Drops the sums that the program wrote to. A bucket's views share one version."""
        self._follow_captures()
        if not self._seen:
            return
        for parameter, (seen, version) in self._seen.items():
            gradient = seen()
            is_replaced = gradient is not parameter.grad
            if gradient is None or is_replaced or version_of(gradient) != version:
                self._intact.discard(parameter)
                self._sums.pop(parameter, None)
        self._seen.clear()
        # Under no_sync they outlast this backward too.
        if (self._intact or self._sums) and not ddp.has_joined():
            after_backward(self._note_versions)

    @staticmethod
    def _before_adding(
        owner: "weakref.ref[Accumulation]", watched: "weakref.ref[torch.Tensor]", _: object
    ) -> None:
        self, parameter = owner(), watched()
        if self is None or parameter is None:
            return
        self._forget_edited()
        if parameter in self._intact and parameter.grad is not None:
            self._sums[parameter] = _copy_of(parameter, parameter.grad)
        self._intact.discard(parameter)

    def _earlier_sum(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter.grad if parameter in self._intact else self._sums.get(parameter)

    def _vote(self) -> torch.Tensor:
        """The bits of each earlier sum's norm, or zero, and then their negatives."""
        found = {i: s for p, i in self._places.items() if (s := self._earlier_sum(p)) is not None}
        norms = torch.zeros(len(self._places), device=self._device)
        # A rank that has run out of inputs sends zeros, whatever its gradients hold.
        if found and not ddp.has_joined():
            measured = iter(foreach.norm(list(found.values()), 2, torch.float32))
            if self._has_graph:
                pairs = zip(measured, found.values(), strict=True)
                measured = ((norm + _projection(each)).abs() for norm, each in pairs)
            zero = norms[0]
            norms = torch.stack([next(measured) if i in found else zero for i in range(len(norms))])
        bits = norms.view(torch.int32)
        return torch.stack([bits, -bits])

    @torch.no_grad()
    def prepare(self, bucket: int, gradients: Mapping[torch.Tensor, torch.Tensor]) -> EarlierSums:
        """On backward's stream. `gradients` are the bucket's views, by parameter."""
        self._forget_edited()
        is_first = self._last_bucket is None or bucket <= self._last_bucket
        self._last_bucket = bucket
        earlier = EarlierSums([], [], [], self._vote() if is_first and self._places else None)
        for parameter, gradient in gradients.items():
            if (found := self._earlier_sum(parameter)) is None:
                continue
            earlier.gradients.append(gradient)
            earlier.sums.append(_copy_of(parameter, found) if found is parameter.grad else found)
            earlier.places.append(self._places[parameter])
            self._sums.pop(parameter, None)
        return earlier

    @contextmanager
    def without(self, earlier: EarlierSums, group: dist.ProcessGroup) -> Iterator[None]:
        """Collective. Within it, the gradients lack the earlier sums on which the ranks agree."""
        gradients, sums, places, vote = earlier
        if _C.can_use_side_stream(self._device):
            for tensor in sums if vote is None else [*sums, vote]:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        if vote is not None:
            _groups.communicator(group).all_reduce_max(vote)
            norms = vote[0].view(torch.float32)
            self._agreed = (vote[0] == -vote[1]) & (norms > 0) & norms.isfinite()
        if not sums:
            yield
            return
        unusable = ~self._agreed
        for each, place in zip(sums, places, strict=True):
            # Unlike 0.0, adding it changes no bit.
            each.masked_fill_(unusable[place], -0.0)
        foreach.sub_(gradients, sums)
        yield
        foreach.add_(gradients, sums)

    def end_backward(self, rounds: bool) -> None:
        """After the last bucket. rounds: whether the next backward is expected to round."""
        self._rounds = rounds
        self._forget_all()
        if rounds and not ddp.has_joined():
            after_backward(self._note_averaged)

    def _forget_all(self) -> None:
        self._seen.clear()
        self._intact.clear()
        self._sums.clear()

    def _offer_all(self) -> None:
        self._intact = {p for p in self._places if p.grad is not None and not p.grad.is_sparse}

    def _note_averaged(self) -> None:
        self._offer_all()
        self._note_versions()

    def _note_versions(self) -> None:
        for parameter in (*self._intact, *self._sums):
            if (gradient := parameter.grad) is not None:
                self._seen[parameter] = weakref.ref(gradient), version_of(gradient)
