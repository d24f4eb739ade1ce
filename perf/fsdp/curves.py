"""Judges the runs that loss.py wrote, and plots them. The JSON and the SVG go beside them."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import report
from contenders import CONTROL, NARROW
from loss import RUNS

# By scaling, None for bf16, and seed.
Runs = dict[tuple[str | None, int], dict[str, Any]]
Curve = NDArray[np.floating[Any]]
POINTS = 50
# The percentage by which a final loss may differ from bf16's, where that is not 2.
MOST_APART = {"block": 1, NARROW.scaling: 0.5}


def paired_seeds(runs: Runs) -> dict[str, list[int]]:
    """The seeds of each scaling that has all of its runs, and bf16's beside them."""
    wanted: dict[str, list[int]] = {}
    for contender, seed in RUNS:
        if contender.scaling:
            wanted.setdefault(contender.scaling, []).append(seed)
    return {
        scaling: seeds
        for scaling, seeds in wanted.items()
        if all((scaling, seed) in runs and (None, seed) in runs for seed in seeds)
    }


def judge(runs: Runs, results: report.Report) -> None:
    for contender, seed in RUNS:
        if (contender.scaling, seed) not in runs:
            results.failures[f"{contender.name}, seed {seed}"] = "it did not finish"
    for scaling, seeds in paired_seeds(runs).items():
        ours, bf16 = (
            statistics.fmean(runs[kind, seed]["final_loss"] for seed in seeds)
            for kind in (scaling, None)
        )
        name = f"{scaling}, seeds {seeds}: {ours:.4f} against bf16's {bf16:.4f}, % apart"
        excess = 100 * (ours / bf16 - 1)
        if scaling == CONTROL.scaling:
            results.judge(name, excess, ">=", MOST_APART[NARROW.scaling])
        else:
            results.judge(name, abs(excess), "<=", MOST_APART.get(scaling, 2))


def plot(runs: Runs, path: Path) -> None:
    def binned(values: Curve) -> Curve:
        return np.array([part.mean() for part in np.array_split(values, min(POINTS, len(values)))])

    def curve(scaling: str | None, seeds: list[int]) -> Curve:
        return binned(np.mean([runs[scaling, seed]["losses"] for seed in seeds], axis=0))

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for scaling, seeds in paired_seeds(runs).items():
        steps = binned(np.arange(len(runs[scaling, seeds[0]]["losses"])) + 1.0)
        ours, bf16 = curve(scaling, seeds), curve(None, seeds)
        if not left.lines:
            left.plot(steps, bf16, "k", linewidth=3, label=f"bf16, seeds {seeds}")
        left.plot(steps, ours, linewidth=1, label=f"{scaling}, seeds {seeds}")
        right.plot(steps, 100 * (ours / bf16 - 1), linewidth=1)
    left.set(xlabel="step", ylabel="training loss (nats a byte)")
    left.legend()
    right.axhline(0, color="k", linewidth=0.5)
    right.set(xlabel="step", ylabel="% above bf16 with the same seeds")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="loss.py's output")
    path = parser.parse_args().runs
    if path.suffix != ".jsonl" or not path.is_file() or not path.stat().st_size:
        parser.error(f"{path} is not a .jsonl file with a finished run")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    runs = {(run["scaling"], run["seed"]): run for run in lines}
    first = lines[0]
    results = report.Report(path.with_suffix(".json"), first["tiny"])
    results.figures["runs"] = [{k: v for k, v in run.items() if k != "losses"} for run in lines]
    results.say(f"{first['device']}, {first['backend']}, 2 ranks: {first['plan']}")
    results.say(
        f"{first['parameters']:,} parameters, on {first['training_tokens']:,} bytes of Python's "
        f"documentation. The final loss is the mean over {first['held_out_tokens']:,} other bytes."
    )
    judge(runs, results)
    with results.attempt("plot"):
        plot(runs, path.with_suffix(".svg"))
    sys.exit(results.close())


if __name__ == "__main__":
    main()
