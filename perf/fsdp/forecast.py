"""The forecast of `fp8comm bench` beside real FSDP steps of the same ranks. Run it under torchrun.

A model here is a stack of like units, whose embedding and head are too small to matter. Its step
includes all that the forecast leaves out, such as attention and the optimizer.
"""

from dataclasses import replace
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh

import launch
import llama
import report
import step
import unshard
from contenders import BARE, NARROW, STOCK
from fp8comm._bench import options, sweep, timing
from fp8comm._bench.deadline import Deadline
from fp8comm._bench.job import Job
from fp8comm._bench.results import Results
from fp8comm._bench.verdict import AUTO_GRADS, AUTO_WEIGHTS, Forecast, Setting

SETTINGS = {
    STOCK: Setting(),
    BARE: Setting(AUTO_WEIGHTS, AUTO_GRADS),
    NARROW: Setting("fp6", "fp4"),
}
MOST_ERROR = 0.15


class Stack(NamedTuple):
    shape: llama.Shape
    tokens: int


# The block of step.py, and that of Llama-3-8B, which `bench` forecasts by default.
STACKS = (
    Stack(replace(step.WIDE, vocabulary=256), tokens=512),
    Stack(replace(unshard.LLAMA_3_8B, depth=3), tokens=4096),
)


def compare(
    results: report.Report, job: Job, swept: Results, mesh: DeviceMesh, stack: Stack
) -> None:
    shape, tokens = stack
    unit = step.parameters(replace(shape, depth=1)) - step.parameters(replace(shape, depth=0))
    rate = timing.matmul_rate(job, unit, tokens)
    forecast = Forecast(swept.curves(), unit, tokens, rate, overlaps=job.on_gpu)
    expected = {c.name: 1e3 * shape.depth * forecast.seconds(s) for c, s in SETTINGS.items()}

    subject = f"{shape.depth} units of {unit / 1e6:.3g}M"
    jobs = {contender.name: step.Job(contender, shape, tokens, mesh) for contender in SETTINGS}
    times = step.take_turns(results, jobs, rounds=3)
    results.figures[subject] = {"tokens_a_rank": tokens, "step_ms": times, "forecast_ms": expected}
    for name, median in results.step_times(subject, times).items():
        label = f"error of the forecast of {expected[name]:.1f} ms for {name}"
        results.judge(label, abs(expected[name] / median - 1), "<=", MOST_ERROR)


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument("--max-size", default="1G", help="as for bench (default: %(default)s)")
    arguments = report.parse(parser)
    words = (
        ["--device=cpu", "--max-size=1M"] if arguments.tiny else ["--max-size", arguments.max_size]
    )
    given, rank = options.parse([*words, "--no-peer", "--seconds=180"]), options.launched_rank()
    results, swept = report.Report(arguments.output, arguments.tiny, rank), Results()
    with Deadline(given.seconds, rank, print) as deadline:
        job = Job(given, deadline)
        sweep.run(job, given, swept)
        if swept.failures:
            raise RuntimeError("; ".join(swept.failures))
        results.figures |= {"setting": job.environment.caveat, "ranks": job.size}
        mesh = DeviceMesh.from_group(job.new_group("default"), job.device.type)
        for stack in [Stack(step.TINY, 32)] if arguments.tiny else STACKS:
            compare(results, job, swept, mesh, stack)
            results.save()
    launch.end(results.close())


if __name__ == "__main__":
    main()
