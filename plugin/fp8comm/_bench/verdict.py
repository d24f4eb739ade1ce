"""The arithmetic of the verdict. It measures nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from fp8comm._bench.cases import BF16, GATHER, SCATTER, Case
from fp8comm._bench.results import Curve
from fp8comm._topology import NVLINK_SAVING

# A smaller gain is within the noise of the timings, and is not worth any rounding.
WORTHWHILE = 1.05
# The recipes that enable's "auto" stands for.
AUTO_WEIGHTS, AUTO_GRADS = "e2m5", "block"


def pays_from(fp8: Curve, baseline: Curve) -> int | None:
    """The size from which FP8 is faster at every size that was measured."""
    first = None
    for size in reversed(fp8):
        if fp8[size] >= baseline[size]:
            break
        first = size
    return first


def seconds_at(curve: Curve, size: int) -> float:
    """Linear between measured sizes. Below them latency rules, and above them bandwidth."""
    if size <= min(curve):
        return curve[min(curve)]
    for low, high in pairwise(curve):
        if size <= high:
            return curve[low] + (curve[high] - curve[low]) * (size - low) / (high - low)
    return curve[max(curve)] * size / max(curve)


class Setting(NamedTuple):
    """How FSDP communicates. By default as stock PyTorch does."""

    weights: str = BF16
    grads: str = BF16
    peer: bool = False

    def cases(self) -> tuple[Case, Case]:
        return (
            Case(GATHER, self.weights, self.peer and self.weights != BF16),
            Case(SCATTER, self.grads, self.peer and self.grads != BF16),
        )


@dataclass(frozen=True)
class Forecast:
    """For one FSDP unit among many alike, which is resharded after its forward."""

    curves: Mapping[Case, Curve]
    parameters: int
    tokens: int
    matmul_rate: float
    # Whether one unit's collectives run beside another's matmuls, as on a GPU.
    overlaps: bool

    @property
    def size(self) -> int:
        return 2 * self.parameters

    @property
    def matmul_seconds(self) -> float:
        """Of forward and backward, which takes two thirds."""
        return 6 * self.parameters * self.tokens / self.matmul_rate

    @property
    def may_be_left_wide(self) -> bool:
        """Whether "auto" may take it for too small to pay, whatever was measured.

        Even between two ranks, a rank saves over a third of a byte for each parameter.
        """
        return self.overlaps and self.parameters < 3 * NVLINK_SAVING

    def covers(self, setting: Setting) -> bool:
        return all(case in self.curves for case in setting.cases())

    def seconds(self, setting: Setting) -> float:
        """A gather for the forward, and a gather and a reduce-scatter for the backward."""
        gather, scatter = (seconds_at(self.curves[case], self.size) for case in setting.cases())
        forward = self.matmul_seconds / 3
        if self.overlaps:
            return max(forward, gather) + max(2 * forward, gather + scatter)
        return 3 * forward + 2 * gather + scatter

    def gain(self, setting: Setting) -> float:
        return self.seconds(Setting()) / self.seconds(setting)

    def best(self, weights: tuple[str, ...], grads: tuple[str, ...], start: Setting) -> Setting:
        """Stays with `start`, and then with each choice, unless a later one is worthwhile over it.

        The later ones use peer memory, or recipes that come later in the lists.
        """
        chosen = start
        for peer, for_weights, for_grads in product((False, True), weights, grads):
            setting = Setting(for_weights, for_grads, peer)
            if self.covers(setting) and self.gain(setting) >= WORTHWHILE * self.gain(chosen):
                chosen = setting
        return chosen

    def advice(self) -> Setting:
        """Among the default recipes: in both directions, in one, or in neither."""
        return self.best((AUTO_WEIGHTS, BF16), (AUTO_GRADS, BF16), Setting())

    def narrower_advice(self) -> Setting | None:
        """A setting with fp6 or fp4, if it is worthwhile over advice()."""
        chosen = self.best((AUTO_WEIGHTS, BF16, "fp6"), (AUTO_GRADS, BF16, "fp4"), self.advice())
        return chosen if "fp6" in chosen or "fp4" in chosen else None
