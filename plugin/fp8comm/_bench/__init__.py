"""`torchrun ... -m fp8comm bench`: checks and times the collectives, and says whether FP8 pays."""

import sys
from collections.abc import Sequence

import torch.distributed as dist

from fp8comm._bench import files, options, report, sweep
from fp8comm._bench.deadline import Deadline
from fp8comm._bench.job import Job
from fp8comm._bench.options import RefusalError
from fp8comm._bench.results import Results


def _run(given: options.Options) -> int:
    rank = options.launched_rank()
    results = Results()

    def conclude(overrun: str | None) -> None:
        if overrun is not None:
            results.failures.append(overrun)
        if rank == 0:
            report.conclusion(results, given)
            files.write(results, given)

    if rank == 0:
        files.prepare(given)
    with Deadline(given.seconds, rank, conclude) as deadline:
        job = Job(given, deadline)
        sweep.run(job, given, results)
        deadline.conclude()
        # torchrun ends every rank once one has failed, so none leaves before rank 0 has written.
        job.barrier()
        dist.destroy_process_group()
    return 1 if results.failures else 0


def main(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    try:
        return _run(options.parse(arguments))
    except RefusalError as error:
        print(f"fp8comm bench: {error}", file=sys.stderr)
        return 2
