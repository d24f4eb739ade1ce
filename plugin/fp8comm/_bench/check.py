"""The two checks of a collective's result. Neither holds a rule of rounding."""

from typing import NamedTuple

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm._bench.cases import COLUMNS, GATHER, ROW_BYTES, SCATTER, Case, input_rows
from fp8comm._bench.job import Job
from fp8comm._bench.results import Call

# Twice the relative error of one rounding of Gaussian values. A call rounds up to three times.
_ERROR_LIMITS = {"block": 0.053, "e2m5": 0.013, "fp6": 0.057, "fp4": 0.23}
_DISTINCT_ROWS = 61
_ROWS_COMPARED_AT_ONCE = 1024


def _count_differences(actual: torch.Tensor, expected: torch.Tensor) -> int:
    # In parts, since counting takes several times the memory of what is counted.
    parts = (x.view(torch.int16).split(_ROWS_COMPARED_AT_ONCE) for x in (actual, expected))
    return sum(int((one != other).count_nonzero()) for one, other in zip(*parts, strict=True))


def _known_problem(
    job: Job, collective: str, size: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's input, and the result that every recipe must give exactly.

    A row holds ±1 and ±1/2 times a power of two. In a sum, one rank gives it once, one gives it
    twice, and the rest give zeros. Every format holds each partial sum of those without rounding,
    in whatever order and on however many levels the ranks add them.
    """
    # The CPU's generator gives all ranks the same numbers, even on different kinds of GPU.
    generator = torch.Generator().manual_seed(seed)

    def draw(choices: int, *shape: int) -> torch.Tensor:
        return torch.randint(choices, shape, generator=generator)

    rows = size // ROW_BYTES
    values = torch.tensor([1, -1, 0.5, -0.5], dtype=torch.bfloat16)
    patterns = values[draw(len(values), _DISTINCT_ROWS, COLUMNS)].to(job.device)
    pattern_of_row, magnitudes = draw(_DISTINCT_ROWS, rows), 2.0 ** (draw(16, rows) - 8)

    def tensor(part: slice, weights: torch.Tensor | int) -> torch.Tensor:
        factors = (magnitudes * weights)[part, None].to(job.device, torch.bfloat16)
        return patterns.index_select(0, pattern_of_row[part].to(job.device)).mul_(factors)

    share = rows // job.size
    own, whole = slice(job.rank * share, (job.rank + 1) * share), slice(rows)
    if collective == GATHER:
        return tensor(own, 1), tensor(whole, 1)
    weights = (draw(job.size, rows) == job.rank) + 2 * (draw(job.size, rows) == job.rank)
    return tensor(whole, weights), tensor(own if collective == SCATTER else whole, 3)


def known_result(job: Job, case: Case, group: dist.ProcessGroup, size: int, seed: int) -> Call:
    """Collective. Makes one call whose result is known, and counts the elements that differ.

    Give each call a seed of its own, so that what an earlier one left in memory cannot pass.
    """
    x, expected = _known_problem(job, case.collective, size, seed)
    stats = _groups.communicator(group).stats
    before = stats()
    wrong = _count_differences(case.run(x, group), expected)
    after = stats()
    counts = (getattr(after, name) - getattr(before, name) for name in Call._fields[1:])
    return Call(*job.totals(wrong, *counts))


class Rounding(NamedTuple):
    # Elements of all ranks whose bits are not those of the CPU's kernels over Gloo.
    wrong: int
    # The largest relative distance of a rank's result from the unquantized one.
    error: float
    error_limit: float


def rounding(job: Job, case: Case, group: dist.ProcessGroup, size: int) -> Rounding:
    """Collective. Makes one call on Gaussian values."""
    rows = input_rows(case.collective, size, job.size)
    x = torch.randn(rows, COLUMNS, generator=torch.Generator().manual_seed(job.rank)).bfloat16()
    actual = case.run(x.to(job.device, copy=True), group).cpu()
    on_host = case.run(x.clone(), job.host_group)
    exact = case.baseline.run(x.float(), job.host_group)
    error = ((actual.float() - exact).norm() / exact.norm()).nan_to_num(nan=torch.inf)
    (wrong,) = job.totals(_count_differences(actual, on_host))
    return Rounding(wrong, job.most(error.item()), _ERROR_LIMITS[case.recipe])
