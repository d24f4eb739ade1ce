"""The order of a run: connect, check the rounding, then check and time ever larger sizes."""

import itertools
from collections.abc import Iterator

import torch.distributed as dist

from fp8comm import _groups
from fp8comm._bench import check, report, timing
from fp8comm._bench.cases import RECIPES_OF, ROW_BYTES, Case, fp8_cases
from fp8comm._bench.job import Job
from fp8comm._bench.options import Options, RefusalError
from fp8comm._bench.results import Results, Row

# For each collective, the group on which each of its cases runs.
_Groups = dict[str, dict[Case, dist.ProcessGroup]]

_SMALLEST, _GROWTH = 64 << 10, 4
_LARGEST = {"cuda": 1 << 30, "cpu": 64 << 20}
# A rank holds an input, a result, the expected one and workspace. This leaves as much again.
_MEMORY_A_BYTE = 8


def _sizes(ranks: int, largest: int) -> list[int]:
    """Of the whole tensor, with the same whole number of rows for each rank."""
    step = ranks * ROW_BYTES
    if largest < step:
        raise RefusalError(f"--max-size is {largest}, but {ranks} ranks need {step} bytes or more")
    powers = (_SMALLEST * _GROWTH**n for n in itertools.count())
    wanted = [*itertools.takewhile(lambda size: size < largest, powers), largest]
    return sorted({size // step * step for size in wanted} - {0})


def _connect(job: Job, wants_peer: bool) -> tuple[_Groups, str | None]:
    """Also returns why peer memory is left out."""
    job.deadline.activity = f"connecting over {job.environment.transport}"
    by_route = {False: job.new_group("default")}
    obstacle: str | None = "--no-peer is given"
    if wants_peer:
        job.deadline.activity = "connecting peer memory, which --no-peer leaves out"
        by_route[True] = job.new_group("peer")
        reason = _groups.communicator(by_route[True]).peer_obstacle(job.device)
        obstacle = reason and f"the ranks cannot use it, since {reason}"
    groups = {
        name: {case: by_route[case.peer] for case in [Case(name), *fp8_cases(name, not obstacle)]}
        for name in RECIPES_OF
    }
    return groups, obstacle


def _check_rounding(job: Job, groups: _Groups, size: int, results: Results) -> dict[Case, float]:
    """Returns each case's relative error."""
    errors = {}
    for cases in groups.values():
        for case in [case for case in cases if case != case.baseline]:
            job.deadline.activity = f"checking the rounding of {case}"
            wrong, errors[case], limit = check.rounding(job, case, cases[case], size)
            if wrong:
                results.fail_check(f"{case}: {wrong:,} element(s) differ from the CPU's over Gloo")
            if errors[case] > limit:
                results.fail_check(f"{case}: its error is {errors[case]:.3f}; the limit is {limit}")
    return errors


def _measure(
    job: Job, cases: dict[Case, dist.ProcessGroup], size: int, seeds: Iterator[int]
) -> list[Row]:
    checked = {}
    for case, group in cases.items():
        job.deadline.activity = f"checking {case} at {size:,} bytes"
        checked[case] = check.known_result(job, case, group, size, next(seeds))
    # A call that peer memory does not cover takes the usual transport, and is not timed as its.
    timed = {case: cases[case] for case in cases if checked[case].peer_collectives or not case.peer}
    times = timing.collectives(job, timed, size)
    return [Row(case, size, *times[case], checked[case]) for case in timed]


def run(job: Job, options: Options, results: Results) -> None:
    """Collective. Adds to `results` as it goes, alike on every rank, and rank 0 prints them."""
    say = report.say if job.rank == 0 else lambda text: None
    sizes = _sizes(job.size, options.max_size or _LARGEST[job.device.type])
    results.environment = job.environment
    say(report.header(job.environment))
    groups, obstacle = _connect(job, options.peer)
    say(report.peer_memory(job.environment, obstacle))
    errors = _check_rounding(job, groups, sizes[0], results)
    say(report.rounding(errors))
    if results.failures:
        return
    results.matmul_rate = timing.matmul_rate(job, options.parameters, options.tokens)

    say(report.table_head(with_peer=not obstacle))
    free, seeds, cost_a_byte = job.free_bytes(), itertools.count(), 0.0
    for size in sizes:
        if size > sizes[0] and size * _MEMORY_A_BYTE > free:
            say(report.stop(size, "memory"))
            return
        if size > sizes[0] and not job.has_time_for(size * cost_a_byte):
            say(report.stop(size, "time; --seconds gives more"))
            return
        start = job.deadline.elapsed()
        for cases in groups.values():
            rows = _measure(job, cases, size, seeds)
            results.rows += rows
            for row in rows:
                if wrong := row.checked.wrong:
                    results.fail_check(f"{row.case}: {wrong:,} wrong element(s) at {size:,} bytes")
            say(report.table_line(job.environment, rows, not obstacle, job.deadline.elapsed()))
        if results.failures:
            return
        cost_a_byte = (job.deadline.elapsed() - start) / size
