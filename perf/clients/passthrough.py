"""The host time that backend "fp8" adds to a call that it passes through.

Groups of one rank run all of PyTorch's code for a call and never wait for a peer. Batches of calls
take turns on the backends, and a figure is the median of the differences within a turn. A second
group of the stock backend shows what difference is noise.
"""

import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

import report

TARGET_US = 5
ELEMENTS = 1024
STOCK, TWIN, OURS = "stock", "twin", "fp8"

Call = Callable[..., Any]


def calls(device: torch.device) -> dict[str, Call]:
    """Each takes `group` and `async_op`."""
    x, y = torch.randn(2, ELEMENTS, dtype=torch.bfloat16, device=device)
    # Newer versions of PyTorch deprecate the older names.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all_reduce": partial(dist.all_reduce, x),
        "all_gather": partial(gather, y, x),
        "all_gather, list": partial(dist.all_gather, [y], x),
        "reduce_scatter": partial(scatter, y, x),
        "all_to_all": partial(dist.all_to_all_single, y, x),
        "broadcast": partial(dist.broadcast, x, 0),
    }


def microseconds(call: Call, group: dist.ProcessGroup, async_op: bool, batch: int) -> float:
    start = time.perf_counter()
    for _ in range(batch):
        work = call(group=group, async_op=async_op)
        if async_op:
            work.wait()
    return (time.perf_counter() - start) / batch * 1e6


def take_turns(
    measure: Callable[[dist.ProcessGroup], float],
    groups: dict[str, dist.ProcessGroup],
    device: torch.device,
    turns: int,
) -> dict[str, list[float]]:
    names = list(groups)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(measure(groups[name]))
            torch.get_device_module(device).synchronize()
    # The first turn warms up.
    return {name: samples[1:] for name, samples in times.items()}


def summarize(times: dict[str, list[float]]) -> dict[str, float]:
    """The stock backend's time, and what each of the others adds to it."""
    added = {
        name: statistics.median(a - b for a, b in zip(samples, times[STOCK], strict=True))
        for name, samples in times.items()
    }
    return added | {STOCK: statistics.median(times[STOCK])}


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    device = torch.device("cpu") if arguments.tiny else torch.device("cuda", 0)
    stock, turns, batch = ("gloo", 4, 10) if arguments.tiny else ("nccl", 60, 40)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    backends = {STOCK: stock, TWIN: stock, OURS: "fp8"}
    groups: dict[str, Any] = {name: dist.new_group(backend=each) for name, each in backends.items()}

    results = report.Report(arguments.output, arguments.tiny)
    results.say(f"Host us a call on {stock!r}, and what the others add; {ELEMENTS} bf16, one rank")
    results.say(f"{'':<28}" + "".join(f"{name:>13}" for name in groups))
    rows: dict[str, dict[str, float]] = {}
    gc.disable()
    for name, call in calls(device).items():
        for async_op in (False, True):
            label = f"{name}, async" if async_op else name
            with results.attempt(label):
                measure = partial(microseconds, call, async_op=async_op, batch=batch)
                row = rows[label] = summarize(take_turns(measure, groups, device, turns))
                results.say(f"{label:<28}" + "".join(f"{us:>13.2f}" for us in row.values()))
    results.figures |= {"stock": stock, "turns": turns, "batch": batch, "microseconds": rows}
    if rows:
        most = max(row[OURS] for row in rows.values())
        results.judge("the most host us added to a call", most, "<=", TARGET_US)
    dist.destroy_process_group()
    sys.exit(results.close())


if __name__ == "__main__":
    main()
