#!/usr/bin/env python3
"""Plots the wire-bound training steps of `make bench` beside their baselines."""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

BASELINE, RIVAL, OURS = "#8c959f", "#d4a72c", "#0969da"
CAPTION = (
    "Ranks share one GPU and talk over loopback, like a slow network. NCCL's defaults; medians."
)


@dataclass(frozen=True)
class Bar:
    label: str
    key: str
    color: str


@dataclass(frozen=True)
class Panel:
    """The first bar is the baseline. `keys` lead to the table of times within the file."""

    title: str
    file: str
    keys: tuple[str, ...]
    bars: tuple[Bar, ...]


FSDP = (
    Bar("bf16", "stock bf16", BASELINE),
    Bar("torchao", "torchao precomputed", RIVAL),
    Bar("fp8comm", "fp8comm", OURS),
)
DDP = (Bar("bf16 hook", "bf16_compress_hook", BASELINE), Bar("fp8comm", "fp8comm", OURS))
TP = (
    Bar("bf16", "bf16: forward", BASELINE),
    Bar("fp8comm", "fp8comm block, Linear: forward", OURS),
)
PANELS = (
    Panel("FSDP2 step", "fsdp-step-2.json", ("step_ms",), FSDP),
    Panel("Sequence-parallel forward", "clients-tp.json", ("ms",), TP),
    Panel("DDP step, 25 MiB buckets", "clients-ddp.json", ("bucket_cap_mb=25", "step_ms"), DDP),
    Panel("DDP step, 200 MiB buckets", "clients-ddp.json", ("bucket_cap_mb=200", "step_ms"), DDP),
)


@dataclass(frozen=True)
class Measured:
    panel: Panel
    ranks: int
    milliseconds: list[float]


def read(panel: Panel, results: Path) -> Measured:
    path = results / panel.file
    try:
        table = document = json.loads(path.read_text())
        if not document["setting"].startswith("Wire-bound"):
            raise ValueError("the run was not wire-bound")
        if document["failures"]:
            raise ValueError(f"the run failed for {', '.join(document['failures'])}")
        for key in panel.keys:
            table = table[key]
        medians = [statistics.median(table[bar.key]) for bar in panel.bars]
        return Measured(panel, document["ranks"], medians)
    except KeyError as error:
        sys.exit(f"plot_steps: {path}: it has no {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"plot_steps: {path}: {getattr(error, 'strerror', error)}")


def draw(all_measured: list[Measured]) -> Figure:
    # Opaque, so that the text can be read on a dark page too.
    layout = ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1)
    figure = Figure(figsize=(8.4, 2.8), layout=layout, facecolor="white")
    grid = figure.subplots(2, 2, height_ratios=(len(FSDP), len(DDP)))
    for axes, measured in zip(grid.flat, all_measured, strict=True):
        bars, times = measured.panel.bars, measured.milliseconds
        drawn = axes.barh([bar.label for bar in bars], times, color=[bar.color for bar in bars])
        labels = [f"{time:,.0f} ms" for time in times]
        for index in range(1, len(times)):
            labels[index] += f", {times[0] / times[index]:.2f}\N{MULTIPLICATION SIGN}"
        axes.bar_label(drawn, labels, padding=4)[-1].set_fontweight("bold")
        title = f"{measured.panel.title}, {measured.ranks} ranks"
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.45 * max(times)), xticks=[], frame_on=False)
        axes.invert_yaxis()
        axes.tick_params(length=0)
    figure.supxlabel(CAPTION, fontsize=9, color="#57606a")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that `make bench` filled")
    parser.add_argument("-o", "--output", type=Path, help="by default steps.svg in that folder")
    arguments = parser.parse_args()
    figure = draw([read(panel, arguments.results) for panel in PANELS])
    # The same results give the same file, with text that stays text.
    with matplotlib.rc_context({"svg.hashsalt": "steps", "svg.fonttype": "none"}):
        figure.savefig(arguments.output or arguments.results / "steps.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
