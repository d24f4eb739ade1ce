"""The start and the end of a benchmark whose ranks torchrun launches."""

import argparse
import os
import sys
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

import placement
import report


def start(arguments: argparse.Namespace) -> tuple[torch.device, report.Report]:
    """Collective. Makes the default group, and a report that opens with what timings on it mean."""
    device, meaning = placement.choose_device("cpu" if arguments.tiny else "cuda")
    settings = {name: os.environ.get(name, "default") for name in placement.NCCL_TUNING}
    dist.init_process_group(placement.backend(device), timeout=timedelta(seconds=40))
    results = report.Report(arguments.output, arguments.tiny, dist.get_rank())
    results.figures |= {"setting": meaning, "nccl": settings, "ranks": dist.get_world_size()}
    results.say(meaning)
    results.say(" ".join(f"{name}={value}" for name, value in settings.items()))
    return device, results


def end(status: int) -> NoReturn:
    """Collective, since torchrun ends every rank once one has failed."""
    placement.over_ranks(0)
    dist.destroy_process_group()
    sys.exit(status)
