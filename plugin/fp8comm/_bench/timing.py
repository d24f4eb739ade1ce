"""Times collectives side by side, and the matmuls that they would overlap."""

import math
import statistics
from collections.abc import Mapping
from functools import partial

import torch
import torch.distributed as dist

from fp8comm._bench.cases import ALL_REDUCE, COLUMNS, Case, input_rows
from fp8comm._bench.job import Job

_ROUNDS = 5
# Short calls are timed in batches of about so many seconds, which outweigh the ranks' skew.
_BATCH_SECONDS = 0.02
_WIDEST_MATMUL = 4096


def _batch_length(seconds_a_call: float, ranks: int) -> int:
    # Each all-reduce multiplies its input by up to the count of ranks, and bf16 ends at 2**128.
    most = int(100 / math.log2(ranks))
    return min(math.ceil(_BATCH_SECONDS / seconds_a_call), most)


def collectives(
    job: Job, groups: Mapping[Case, dist.ProcessGroup], size: int
) -> dict[Case, tuple[float, int]]:
    """Collective. For warmed-up cases of one collective: seconds a call, and the calls timed.

    The cases take turns, so that a change in the link's speed meets them all.
    """
    collective = next(iter(groups)).collective
    rows = input_rows(collective, size, job.size)
    x = torch.randn(rows, COLUMNS, dtype=torch.bfloat16, device=job.device)
    batches: dict[Case, list[tuple[float, int]]] = {case: [] for case in groups}
    for number in range(_ROUNDS):
        start = job.deadline.elapsed()
        for case in reversed(batches) if number % 2 else batches:
            job.deadline.activity = f"timing {case} at {size:,} bytes"
            calls = _batch_length(batches[case][-1][0], job.size) if number else 1
            call = partial(case.run, x.clone() if collective == ALL_REDUCE else x, groups[case])
            batches[case].append((job.seconds_a_call(call, calls), calls))
            del call  # Frees the copy before the next one is made.
        if not job.has_time_for(job.deadline.elapsed() - start):
            break
    return {
        case: (statistics.median(seconds for seconds, _ in timed), sum(calls for _, calls in timed))
        for case, timed in batches.items()
    }


def _linear(x: torch.Tensor, weight: torch.Tensor) -> None:
    """The three matmuls of a linear layer's forward and backward."""
    y = x @ weight.T
    y @ weight
    y.T @ x


def matmul_rate(job: Job, parameters: int, tokens: int) -> float:
    """Collective. Operations a second of the slowest rank, while all ranks compute in bf16.

    The layer grows towards one of the unit's, but stops early on a device that is slow.
    """
    job.deadline.activity = "timing matmuls"
    width = 128
    while True:
        rows = min(tokens, 2 * width)
        x, weight = (
            torch.randn(length, width, dtype=torch.bfloat16, device=job.device)
            for length in (rows, width)
        )
        call = partial(_linear, x, weight)
        call()
        calls = _batch_length(job.seconds_a_call(call, 1), job.size)
        seconds = statistics.median(job.seconds_a_call(call, calls) for _ in range(3))
        # A transformer's block has about 12 square matrices' worth of parameters.
        is_wide_enough = width == _WIDEST_MATMUL or 12 * (2 * width) ** 2 > 2 * parameters
        if is_wide_enough or seconds > 2 * _BATCH_SECONDS or not job.has_time_for(100 * seconds):
            return 6 * rows * width**2 / seconds
        width *= 2
