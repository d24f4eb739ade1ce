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
from loss import BF16, CONTROLS, KEEP_FP8, RUNS, Run

Runs = dict[Run, dict[str, Any]]
Curve = NDArray[np.floating[Any]]
POINTS = 48
# The percentage by which a final loss may exceed bf16's. A control must exceed them all.
MOST_ABOVE = {"auto": 0.2, "fp6+fp4": 0.5, KEEP_FP8: 0.5}
# The weights that are scored: as the last gather rounds them, and as a checkpoint holds them.
WEIGHTS = ("gathered", "saved")


def read(path: Path) -> Runs:
    runs: Runs = {}
    for line in map(json.loads, path.read_text().splitlines()):
        run, first = Run(line["variant"], line["seed"]), next(iter(runs.values()), line)
        if run in runs:
            raise ValueError(f"{path} has {run} twice")
        for key in ("plan", "text_sha256"):
            if line[key] != first[key]:
                raise ValueError(f"{run} has another {key} than the first run of {path}")
        runs[run] = line
    return runs


def paired_seeds(runs: Runs) -> dict[str, list[int]]:
    """The seeds of each variant that bf16 has too."""
    seeds: dict[str, list[int]] = {}
    for variant, seed in sorted(runs):
        if variant != BF16 and (BF16, seed) in runs:
            seeds.setdefault(variant, []).append(seed)
    return seeds


def mean_over(runs: Runs, variant: str, seeds: list[int], key: str) -> Curve:
    mean: Curve = np.mean([runs[Run(variant, seed)][key] for seed in seeds], axis=0)
    return mean


def excess(ours: Curve, bf16: Curve) -> tuple[float, float]:
    """In percent, with the standard error that comes from the choice of held-out batches."""
    differences = 100 * (ours - bf16) / bf16.mean()
    return float(differences.mean()), float(differences.std(ddof=1) / len(differences) ** 0.5)


def tabulate(runs: Runs, results: report.Report) -> None:
    results.say(f"\n{'held-out loss':<18}" + "".join(f"{key:>9}{'':19}" for key in WEIGHTS))
    for run in sorted(runs, key=lambda run: run.seed):
        row = f"{run!s:<18}"
        for key in WEIGHTS:
            ours, beside = np.array(runs[run][key]), ""
            if run.variant != BF16 and (bf16 := runs.get(Run(BF16, run.seed))):
                beside = "{:+.3f}% +- {:.3f}".format(*excess(ours, np.array(bf16[key])))
            row += f"{ours.mean():>9.5f}{beside:>19}"
        results.say(row)
    finals = [statistics.fmean(runs[run]["saved"]) for run in runs if run.variant == BF16]
    if len(finals) > 1:
        spread = results.figures["bf16_spread_percent"] = 100 * (max(finals) / min(finals) - 1)
        results.say(f"bf16's own seeds are up to {spread:.3f}% apart.\n")


def judge(runs: Runs, results: report.Report) -> None:
    for run in RUNS:
        if run not in runs:
            results.failures[str(run)] = "it has not finished"
    for variant, seeds in paired_seeds(runs).items():
        for key in WEIGHTS:
            above, _ = excess(*(mean_over(runs, each, seeds, key) for each in (variant, BF16)))
            name = f"{variant}, {key} weights, seeds {seeds}: % above bf16"
            if variant in CONTROLS:
                results.judge(name, above, ">=", max(MOST_ABOVE.values()))
            elif variant in MOST_ABOVE:
                results.judge(name, above, "<=", MOST_ABOVE[variant])


def plot(runs: Runs, path: Path) -> None:
    def binned(values: Curve) -> Curve:
        return np.array([part.mean() for part in np.array_split(values, min(POINTS, len(values)))])

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for variant, seeds in paired_seeds(runs).items():
        ours, bf16 = (mean_over(runs, each, seeds, "losses") for each in (variant, BF16))
        steps, ours, bf16 = binned(np.arange(len(ours)) + 1.0), binned(ours), binned(bf16)
        if not left.lines:
            left.plot(steps, bf16, "k", linewidth=3, label=f"bf16, seeds {seeds}")
        left.plot(steps, ours, linewidth=1, label=f"{variant}, seeds {seeds}")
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
    try:
        runs = read(path)
    except ValueError as error:
        parser.error(str(error))
    first = next(iter(runs.values()))
    results = report.Report(path.with_suffix(".json"), first["tiny"])
    results.figures["runs"] = [
        {key: value for key, value in run.items() if key != "losses"}
        | {key: statistics.fmean(run[key]) for key in WEIGHTS}
        for run in runs.values()
    ]
    results.say(f"{first['device']}, PyTorch {first['torch']}: {first['plan']}")
    results.say(
        f"{first['parameters']:,} parameters, trained on {first['training_tokens']:,} bytes and "
        f"scored on {first['held_out_tokens']:,} others, with SHA-256 {first['text_sha256']}."
    )
    tabulate(runs, results)
    judge(runs, results)
    with results.attempt("plot"):
        plot(runs, path.with_suffix(".svg"))
    sys.exit(results.close())


if __name__ == "__main__":
    main()
