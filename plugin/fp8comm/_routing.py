"""Whether a parameter or its gradient travels quantized, and in how many bytes.

The core answers both, from the plans that its collectives follow. Nothing here sends anything.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from fp8comm import _C
from fp8comm._recipe import Recipe, as_recipe, native

NO_GAIN, ONE_RANK, TP_COPIES = "no_gain", "one_rank", "tp_copies"


@dataclass(frozen=True)
class RecipeChoice:
    """What enable was asked for in one direction."""

    recipe: Recipe
    # For the weights that their modules multiply in FP8.
    kept: Recipe
    # With "auto", a tensor is quantized only if that saves enough bytes in its group.
    is_auto: bool = False

    @property
    def uses_rows(self) -> bool:
        """Whether an all-reduce keeps a tensor's rows. With other scalings it flattens them."""
        return self.recipe.scaling in ("row", "tile")

    def for_gather(self, payloads: Iterable["Payload"]) -> tuple[_C.Recipe, _C.Recipe | None]:
        """The two recipes. `kept` is None if no payload needs it, since it costs an all-reduce."""
        keeps = any(payload.keep_fp8 for payload in payloads)
        return native(self.recipe), native(self.kept) if keeps else None


def as_choice(operation: str, direction: str, given: Recipe | str | None) -> RecipeChoice | None:
    if not isinstance(given, Recipe | str | None):
        raise TypeError(
            f"{operation}: {direction} is {given!r}; "
            "it takes a Recipe, a name of one, 'auto' or None"
        )
    if given is None:
        return None
    if given == "auto":
        # A weight that is only decoded again needs precision. A gradient needs range.
        recipe = Recipe("block", "e2m5" if direction == "weights" else "e4m3")
        return RecipeChoice(recipe, Recipe("tensor"), is_auto=True)
    try:
        recipe = as_recipe(operation, given)
    except ValueError as error:
        raise ValueError(f"{operation}: {direction}: {error}, or auto") from None
    return RecipeChoice(recipe, recipe)


class Payload(NamedTuple):
    """A whole tensor that is sharded along `dim`, and is cast from `source` to `dtype`."""

    shape: tuple[int, ...]
    dim: int
    source: torch.dtype
    dtype: torch.dtype
    # Why it stays exact, or "".
    reason: str = ""
    keep_fp8: bool = False

    @property
    def is_quantized(self) -> bool:
        return not self.reason and 0 not in self.shape

    def native(self, name: str = "", peers: Sequence[_C.Communicator] = ()) -> _C.Parameter:
        return _C.Parameter(
            name,
            self.shape,
            self.dim,
            self.source,
            self.dtype,
            exemption=self.reason,
            keep_fp8=self.keep_fp8,
            amax_peers=peers,
        )


# The bytes that a rank sends in one collective, on average and counted once for each receiver.
# They are cached, since the blocks of a model are alike and a plan grows with the ranks.
Traffic = Callable[[tuple[Payload, ...], int, RecipeChoice], int]


@lru_cache
def gather_bytes(payloads: tuple[Payload, ...], ranks: int, choice: RecipeChoice) -> int:
    described = [payload.native() for payload in payloads]
    return _C.unshard_bytes(described, ranks, *choice.for_gather(payloads)) // ranks


@lru_cache
def reduce_scatter_bytes(payloads: tuple[Payload, ...], ranks: int, choice: RecipeChoice) -> int:
    described = [payload.native() for payload in payloads]
    return _C.reduce_scatter_bytes(described, ranks, native(choice.recipe)) // ranks


@lru_cache
def all_reduce_bytes(payloads: tuple[Payload, ...], ranks: int, choice: RecipeChoice) -> int:
    described = [(payload.shape, payload.dtype, payload.reason) for payload in payloads]
    return _C.all_reduce_bytes(described, ranks, native(choice.recipe)) // ranks


def all_reduce_shape(shape: Sequence[int], choice: RecipeChoice) -> tuple[int, ...]:
    """The shape over which an all-reduce forms the scale groups of a contiguous gradient."""
    if len(shape) < 2:
        return (math.prod(shape),)
    return tuple(shape) if choice.uses_rows else (1, math.prod(shape))


def ring_bytes(whole_bytes: int, ranks: int) -> int:
    """What a rank sends in PyTorch's own gather or reduce-scatter. An all-reduce is one of each."""
    return whole_bytes * (ranks - 1) // ranks


def routed(payload: Payload, ranks: int, choice: RecipeChoice, traffic: Traffic) -> Payload:
    """The payload with its final `reason`, which is "" for a tensor without elements."""
    reason = ""
    if 0 not in payload.shape and not payload.keep_fp8:
        reason = _C.fallback_reason(
            payload.shape, payload.source, payload.dtype, payload.reason, native(choice.recipe)
        )
    payload = payload._replace(reason=reason)
    if not (choice.is_auto and payload.is_quantized and ranks > 1):
        return payload
    exact = payload._replace(source=payload.dtype, reason=NO_GAIN, keep_fp8=False)
    if traffic((payload,), ranks, choice) < traffic((exact,), ranks, choice):
        return payload
    return payload._replace(reason=NO_GAIN, keep_fp8=False)


class Terms(NamedTuple):
    """What a group of ranks asks of a collective before it quantizes."""

    # The bytes that it must save under "auto": see _topology.least_saving().
    least_saving: int = 0
    # Why no gradient may be rounded under any recipe, for the log, or "": see _copies.py.
    objection: str = ""


class Route(NamedTuple):
    """How the tensors of one collective travel."""

    # For each tensor, why it stays exact, or "".
    reasons: list[str]
    sent_bytes: int
    stock_bytes: int
    # Whether PyTorch's own collective carries them.
    is_stock: bool
    # If so only because that is too little, the bytes that quantizing would save.
    forgone_bytes: int = 0


def route(
    payloads: Sequence[Payload],
    ranks: int,
    choice: RecipeChoice,
    traffic: Traffic,
    stock_bytes: int,
    terms: Terms,
) -> Route:
    """Chooses fp8comm's collective or PyTorch's, for payloads that routed() has returned.

    Headers and padding can outweigh what a few quantized tensors save, and the casts' launches what
    a small message does.
    """
    if terms.objection:
        reasons = [TP_COPIES if payload.is_quantized else payload.reason for payload in payloads]
        return Route(reasons, stock_bytes, stock_bytes, True)
    sent_bytes = traffic(tuple(payloads), ranks, choice)
    # A module that multiplies in FP8 would launch casts of its own.
    margin = 0 if any(payload.keep_fp8 for payload in payloads) else terms.least_saving
    if not choice.is_auto or sent_bytes + margin < stock_bytes:
        return Route([payload.reason for payload in payloads], sent_bytes, stock_bytes, False)
    why = NO_GAIN if ranks > 1 else ONE_RANK
    reasons = [why if payload.is_quantized else payload.reason for payload in payloads]
    return Route(reasons, stock_bytes, stock_bytes, True, max(0, stock_bytes - sent_bytes))
