"""Reads from a trace of PyTorch's profiler what named spans of the host had the GPU do."""

from dataclasses import dataclass, field
from typing import Any

Event = dict[str, Any]


@dataclass
class Sample:
    # Each kernel, copy and memset in the order of its launch, with its microseconds.
    launches: list[tuple[str, float]] = field(default_factory=list)
    # How many of those are copies or memsets.
    copies: int = 0
    # How many more the process group's all-gather launched.
    left_out: int = 0

    @property
    def microseconds(self) -> float:
        return sum(duration for _, duration in self.launches)


def _covers(span: Event, moment: float) -> bool:
    return bool(span["ts"] <= moment <= span["ts"] + span["dur"])


def samples(events: list[Event], name: str) -> list[Sample]:
    """One for each `record_function(name)`, which must have waited for the GPU."""

    def of(*categories: str) -> list[Event]:
        return [event for event in events if event.get("cat") in categories]

    calls = {call["args"]["correlation"]: call["ts"] for call in of("cuda_runtime", "cuda_driver")}
    # The profiler does not record every kind of launch, but the span covers the work too.
    work: list[tuple[Any, str, float, str]] = [
        (
            calls.get(event["args"]["correlation"], event["ts"]),
            event["name"],
            event["dur"],
            event["cat"],
        )
        for event in of("kernel", "gpu_memcpy", "gpu_memset")
    ]
    gathers = [
        op
        for op in of("cpu_op")
        if op["name"].startswith("c10d::") and "allgather" in op["name"].replace("_", "")
    ]
    found = []
    for span in of("user_annotation"):
        if span["name"] != name:
            continue
        sample = Sample()
        inside = sorted(item for item in work if _covers(span, item[0]))
        for moment, kernel, duration, category in inside:
            if any(_covers(gather, moment) for gather in gathers):
                sample.left_out += 1
            else:
                sample.launches.append((kernel, duration))
                sample.copies += category != "kernel"
        found.append(sample)
    return found
