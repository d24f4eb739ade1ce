"""A benchmark's figures and targets, as text and as JSON."""

import argparse
import json
import logging
import statistics
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch


def flags(description: str | None, tiny: str = "on the CPU") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path, help="the file for the results")
    parser.add_argument("--tiny", action="store_true", help=f"only try the script, {tiny}")
    return parser


def parse(parser: argparse.ArgumentParser, needs_gpu: bool = True) -> argparse.Namespace:
    arguments = parser.parse_args()
    if needs_gpu and not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --tiny tries the script without one")
    if not arguments.output.parent.is_dir():
        parser.error(f"{arguments.output.parent} is not a folder")
    # The summary that each enable() logs would bury the figures.
    logging.getLogger("fp8comm").setLevel(logging.WARNING)
    return arguments


class Report:
    """Every rank keeps one, and that of rank 0 speaks. A missed target is no failure."""

    def __init__(self, path: Path, tiny: bool, rank: int = 0) -> None:
        self.path, self.tiny, self.speaks = path, tiny, rank == 0
        self.failures: dict[str, str] = {}
        self.targets: list[dict[str, Any]] = []
        self.figures: dict[str, Any] = {"torch": torch.__version__, "tiny": tiny}

    def say(self, line: str = "") -> None:
        if self.speaks:
            print(line, flush=True)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Lets the others go on when `name` fails."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures[name] = f"{type(error).__name__}: {error}"

    def step_times(
        self,
        subject: str,
        times: Mapping[str, Sequence[float]],
        last_losses: Mapping[str, float] | None = None,
    ) -> dict[str, float]:
        """Prints a table of each contender's milliseconds, and returns their medians."""
        title = f"step (ms), {subject}"
        heads = f"{'median':>10}{'fastest':>10}{'slowest':>10}"
        self.say(f"\n{title:<32}{heads}" + (f"{'last loss':>12}" if last_losses else ""))
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        for name, taken in times.items():
            spread = f"{medians[name]:>10.1f}{min(taken):>10.1f}{max(taken):>10.1f}"
            self.say(f"{name:<32}{spread}" + (f"{last_losses[name]:>12.4f}" if last_losses else ""))
        return medians

    def judge(self, name: str, figure: float, side: Literal["<=", ">="], target: float) -> None:
        met = figure <= target if side == "<=" else figure >= target
        verdict = "not judged" if self.tiny else "met" if met else "MISSED"
        self.targets.append(
            {"name": name, "figure": figure, "side": side, "target": target, "verdict": verdict}
        )
        self.say(f"{name:<72}{figure:>8.3f}  target {side} {target:<5g} {verdict}")

    def save(self) -> None:
        if self.speaks:
            document = self.figures | {"targets": self.targets, "failures": self.failures}
            self.path.write_text(json.dumps(document, indent=1) + "\n")

    def close(self) -> int:
        """Returns the exit status."""
        self.save()
        for name, reason in self.failures.items():
            self.say(f"FAILED: {name}: {reason}")
        return 1 if self.failures else 0
