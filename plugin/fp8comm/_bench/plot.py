"""Plots the JSON of a sweep: bus bandwidth and speed-up against size."""

# perf/plot.py runs this file without the package, so it imports nothing of fp8comm.
import argparse
import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

FORMAT_VERSION = 1
T = TypeVar("T")


class BadFileError(Exception):
    """Says what is wrong with a file, without its name."""


@dataclass
class Curve:
    """One type of one sweep by one route, out of place."""

    label: str
    caveat: str
    sizes: list[float] = field(default_factory=list)
    fp8: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)
    speedups: list[float] = field(default_factory=list)


def find(document: object, path: str) -> object:
    value: Any = document
    for step in path.split("."):
        try:
            value = value[int(step) if step.isdigit() else step]
        except (KeyError, IndexError, TypeError):
            raise BadFileError(f"it has no '{path}'; give a file from fp8comm-perf -J") from None
    return value


def typed(document: object, path: str, kind: type[T]) -> T:
    value = find(document, path)
    if not isinstance(value, kind):
        raise BadFileError(f"'{path}' is {json.dumps(value)}; it must be a {kind.__name__}")
    return value


def number(document: object, path: str, least: int = 0) -> float:
    value = find(document, path)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadFileError(f"'{path}' is {json.dumps(value)}; it must be a number")
    if not least <= value < math.inf:
        raise BadFileError(f"'{path}' is {value}; it must be finite and at least {least}")
    return value


def route_of(by_peer_memory: object, transport: str) -> str:
    if by_peer_memory == "all":
        return f"peer memory, against {transport}"
    if by_peer_memory == "some":
        return f"peer memory and {transport}, against {transport}"
    return transport


def read(path: Path) -> list[Curve]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BadFileError(error.strerror) from None
    except ValueError as error:
        raise BadFileError(f"it is not JSON ({error}); give a file from fp8comm-perf -J") from None
    version = find(document, "format_version")
    if version != FORMAT_VERSION:
        raise BadFileError(f"its format_version is {version!r}; this reads {FORMAT_VERSION}")

    config = " ".join(
        typed(document, f"config.{key}", str) for key in ("collective", "form", "scaling", "format")
    )
    settings = typed(document, "config", dict)
    if settings.get("stochastic"):
        config += " stochastic"
    if settings.get("baseline") == "fp8":
        config += " against plain FP8"
    ranks = len(typed(document, "environment.ranks", list))
    transport = typed(document, "environment.transport", str)
    caveat = typed(document, "environment.caveat", str)
    environment = typed(document, "environment", dict)
    if incomparable := environment.get("incomparable"):
        caveat = f"{caveat}\n{path.name} has no speed-up: {incomparable}."
    if wrong := find(document, "wrong"):
        caveat = f"{path.name}: {wrong} element(s) were wrong. {caveat}"

    curves: dict[str, Curve] = {}
    for index in range(len(typed(document, "results", list))):
        row = f"results.{index}"
        dtype = typed(document, f"{row}.type", str)
        route = route_of(typed(document, row, dict).get("by_peer_memory"), transport)
        label = f"{path.stem}: {config}, {dtype}, {ranks} rank(s) over {route}"
        curve = curves.setdefault(label, Curve(label, caveat))
        curve.sizes.append(number(document, f"{row}.size", least=1))
        curve.fp8.append(number(document, f"{row}.out_of_place.fp8.busbw"))
        if incomparable:  # Its baseline is left out too: the gap would show the same ratio.
            curve.baseline.append(math.nan)
            curve.speedups.append(math.nan)
            continue
        curve.baseline.append(number(document, f"{row}.out_of_place.baseline.busbw"))
        curve.speedups.append(number(document, f"{row}.out_of_place.speedup"))
    if not curves:
        raise BadFileError("its 'results' is empty")
    return list(curves.values())


def size_label(size: float, _position: int) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:g} {unit}"
        size /= 1024
    return f"{size:g} TiB"


def draw(curves: list[Curve], output: Path) -> None:
    figure = Figure(figsize=(11, 4.6 + 0.2 * len(curves)), layout="constrained")
    bandwidth, speedup = figure.subplots(1, 2, sharex=True)
    for index, curve in enumerate(curves):
        color = f"C{index}"
        bandwidth.plot(curve.sizes, curve.fp8, "o-", color=color)
        bandwidth.plot(curve.sizes, curve.baseline, "x--", color=color)
        speedup.plot(curve.sizes, curve.speedups, "o-", color=color, label=curve.label)
    bandwidth.legend(bandwidth.lines[:2], ["FP8", "baseline"])
    bandwidth.set_ylabel("bus bandwidth (GB/s of unquantized bytes)")
    speedup.axhline(1, color="black", linewidth=0.8)
    speedup.set_ylabel("speed-up of FP8")
    for axes in (bandwidth, speedup):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(size_label))
        axes.tick_params("x", labelrotation=30)
        axes.set_xlabel("unquantized size")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(handles=speedup.lines[: len(curves)], loc="outside lower center")
    figure.suptitle("\n".join(sorted({curve.caveat for curve in curves})), fontsize="medium")
    figure.savefig(output, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, help="default: the first FILE, as .png")
    arguments = parser.parse_args()

    curves: list[Curve] = []
    for path in arguments.files:
        try:
            curves += read(path)
        except BadFileError as error:
            sys.exit(f"{parser.prog}: {path}: {error}")
    output = arguments.output or arguments.files[0].with_suffix(".png")
    try:
        draw(curves, output)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: -o (--output) is '{output}': {error}")
    print(f"wrote {output}")


if __name__ == "__main__":
    main()
