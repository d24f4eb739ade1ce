"""Plots the speed-ups in the JSON of emulated.py, and prints them as a table for the manual."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from published import GIB

TIMES = "\N{MULTIPLICATION SIGN}"
# For each panel, its bars: a label, the row's work and contender, and a color.
PANELS = {
    "Collectives of 1 GiB": (
        ("all-gather", "all-gather", "fp8comm", "#0969da"),
        ("reduce-scatter", "reduce-scatter", "fp8comm", "#54aeff"),
        ("all-reduce", "all-reduce", "fp8comm", "#8c959f"),
    ),
    "FSDP2 step of Llama-3-8B blocks": (
        ("defaults", "FSDP step", "fp8comm", "#1a7f37"),
        ("fp6 and fp4", "FSDP step", "fp8comm fp6 and fp4", "#d4a72c"),
    ),
}
# By a machine's title, and then by work and contender.
SpeedUps = dict[str, dict[tuple[str, str], float]]


def speed_ups(document: dict[str, Any]) -> SpeedUps:
    if document["tiny"]:
        raise ValueError("the run only tried the script")
    if document["failures"]:
        raise ValueError(f"the run failed for {'; '.join(document['failures'])}")
    found: SpeedUps = {}
    for row in document["rows"]:
        if row["work"] == "FSDP step" or row["size"] == GIB:
            speed_up = row["bf16_ms"] / row["ms"]
            found.setdefault(row["title"], {})[row["work"], row["contender"]] = speed_up
    if not found:
        raise ValueError("the run timed no machine")
    return found


def draw_panel(axes: Axes, title: str, found: SpeedUps) -> None:
    bars, thickness = PANELS[title], 0.28
    for number, (label, work, contender, color) in enumerate(bars):
        shift = (number - (len(bars) - 1) / 2) * thickness
        drawn = {
            place + shift: figures[work, contender]
            for place, figures in enumerate(found.values())
            if (work, contender) in figures
        }
        shapes = axes.barh(list(drawn), list(drawn.values()), thickness, color=color, label=label)
        texts = [f"{value:.2f}{TIMES}" for value in drawn.values()]
        axes.bar_label(shapes, texts, padding=3, fontsize=8)
    axes.axvline(1, color="#24292f", linewidth=0.8, zorder=0)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(frame_on=False, xticks=[1], xticklabels=["bf16"])
    axes.margins(x=0.18)
    axes.tick_params(length=0)


def draw(found: SpeedUps, gpu: str) -> Figure:
    # Opaque, so that the text can be read on a dark page too.
    figure = Figure(figsize=(8.4, 1.4 + 0.55 * len(found)), layout="constrained", facecolor="white")
    for axes, title in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        draw_panel(axes, title, found)
    figure.axes[0].set_yticks(range(len(found)), list(found))
    figure.axes[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    caption = f"Emulated: the links are modelled, and all else ran on one {gpu}."
    figure.suptitle(caption, fontsize=9, color="#57606a")
    return figure


def table(found: SpeedUps) -> str:
    bars = [bar for panel in PANELS.values() for bar in panel]
    lines = [["emulated", *(bar[0] for bar in bars)], ["---"] * (1 + len(bars))]
    for title, figures in found.items():
        values = (figures.get(bar[1:3]) for bar in bars)
        lines.append([title, *(f"{value:.2f}{TIMES}" if value else "" for value in values)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that emulated.py wrote")
    parser.add_argument("-o", "--output", type=Path, help="by default beside it, ending in .svg")
    arguments = parser.parse_args()
    try:
        document = json.loads(arguments.results.read_text())
        found = speed_ups(document)
    except KeyError as error:
        sys.exit(f"plot_machines: {arguments.results}: it has no {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"plot_machines: {arguments.results}: {getattr(error, 'strerror', error)}")
    output = arguments.output or arguments.results.with_suffix(".svg")
    # The same results give the same file, with text that stays text.
    with matplotlib.rc_context({"svg.hashsalt": "machines", "svg.fonttype": "none"}):
        draw(found, document["gpu"]).savefig(output, metadata={"Date": None})
    print(table(found))


if __name__ == "__main__":
    main()
