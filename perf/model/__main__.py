"""Predicts the speed-up of FP8 collectives over bf16 NCCL, as Markdown tables."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from .call import GPUS_PER_NODE
from .inputs import Inputs
from .tables import GPUS, TABLES, flag_of

# Wide enough for any machine, and narrow enough that no time overflows.
SMALLEST, LARGEST = 1e-6, 1e9
MOST_GPUS = 1 << 20


def _number(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text)
        if not least <= value <= LARGEST:
            raise argparse.ArgumentTypeError(f"is {text}; it takes {least:g} to {LARGEST:g}")
        return value

    return number


def _gpus(text: str) -> list[int]:
    counts = [int(word) if word.isdecimal() else 0 for word in text.split(",")]
    if not all(GPUS_PER_NODE < n <= MOST_GPUS and n % GPUS_PER_NODE == 0 for n in counts):
        raise argparse.ArgumentTypeError(
            f"is '{text}'; it takes multiples of {GPUS_PER_NODE} from {2 * GPUS_PER_NODE} "
            f"to {MOST_GPUS}, joined by commas"
        )
    return counts


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m perf.model", description=__doc__)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--table", choices=TABLES, action="append", help="print only this table")
    output.add_argument("--update", type=Path, metavar="PAGE", help="rewrite this page's tables")
    parser.add_argument("--gpus", type=_gpus, default=GPUS, help="counts beyond a node, as 16,512")
    for each in fields(Inputs):
        parser.add_argument(
            flag_of(each.name),
            type=_number(SMALLEST if each.metadata["positive"] else 0),
            default=each.default,
            metavar="X",
            help=f"{each.default}; {each.metadata['source']}",
        )
    return parser


def _update(page: Path, tables: dict[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        marker = f"<!-- table: {name} -->"
        found = re.search(rf"^{marker}\n(\|.*\n)*", text, re.MULTILINE)
        if not found:
            raise ValueError(f"{page} has no line '{marker}'")
        text = f"{text[: found.start()]}{marker}\n{table}\n{text[found.end() :]}"
    page.write_text(text, encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    inputs = Inputs(**{each.name: getattr(flags, each.name) for each in fields(Inputs)})
    tables = {name: TABLES[name](inputs, flags.gpus) for name in flags.table or TABLES}
    if not flags.update:
        print("\n\n".join(tables.values()))
        return
    try:
        _update(flags.update, tables)
    except (OSError, ValueError) as error:
        parser.error(f"argument --update: {error}")


if __name__ == "__main__":
    main()
