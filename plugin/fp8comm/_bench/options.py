"""The command line, and what the launcher must have set."""

import argparse
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

COMMAND = "torchrun --standalone --nproc-per-node 2 -m fp8comm bench"
_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9}
_BYTES = {"": 1, "b": 1} | {
    prefix + ending: 1024**power
    for power, prefix in enumerate("kmg", 1)
    for ending in ("", "b", "ib")
}


class RefusalError(Exception):
    """The benchmark cannot run as it was asked to. The text says what to change."""


@dataclass(frozen=True)
class Options:
    parameters: int
    tokens: int
    seconds: int
    max_size: int | None
    device: str | None
    peer: bool
    output: Path
    plot: bool


def _amount(units: Mapping[str, float], examples: str, most: float = 1e15) -> Callable[[str], int]:
    """Makes a parser of a positive number, which may end in one of `units`."""

    def parse(text: str) -> int:
        plain = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip().lower())
        parts = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) *([a-z]*)", plain)
        value = float(parts[1]) * units.get(parts[2], math.nan) if parts else math.nan
        if not 1 <= value <= most:
            raise argparse.ArgumentTypeError(
                f"it is {text!r}; it takes a number from 1 to {most:g}, such as {examples}"
            )
        return round(value)

    return parse


def parse(arguments: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m fp8comm bench",
        description="Checks fp8comm's collectives on these ranks, times them beside bf16, and says "
        "whether FP8 pays.",
    )
    parser.add_argument(
        "--parameters",
        type=_amount(_COUNTS, "218M or 1.5B"),
        default="218M",
        metavar="COUNT",
        help="in the FSDP unit to forecast (default: %(default)s, a block of Llama-3-8B)",
    )
    parser.add_argument(
        "--tokens",
        type=_amount(_COUNTS, "4096"),
        default="4096",
        metavar="COUNT",
        help="of one rank in one forward (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=_amount({"": 1, "s": 1}, "100", most=86400),
        default="100",
        help="the time limit; large sizes that would exceed it are left out (default: %(default)s)",
    )
    parser.add_argument(
        "--max-size",
        type=_amount(_BYTES, "64M or 1GiB"),
        metavar="BYTES",
        help="of the whole bf16 tensor (default: 1G on GPUs, 64M on the CPU)",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda, if there is one")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="skip peer memory")
    parser.add_argument(
        "--output",
        type=lambda text: Path(text).expanduser(),
        default=time.strftime("fp8comm-bench-%Y%m%d-%H%M%S"),
        metavar="FOLDER",
        help="for the JSON and the plots (default: fp8comm-bench-DATE-TIME)",
    )
    parser.add_argument("--plot", action="store_true", help="also draw plots; needs matplotlib")
    return Options(**vars(parser.parse_args(arguments)))


def launched_rank() -> int:
    """This process's rank in the job."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        if not os.environ.get(name, "").isdecimal():
            raise RefusalError(
                f"{name} holds no number; start it as you start training, as in `{COMMAND}`"
            )
    if int(os.environ["WORLD_SIZE"]) < 2:
        raise RefusalError(f"one rank sends nothing; start at least two, as in `{COMMAND}`")
    return int(os.environ["RANK"])
