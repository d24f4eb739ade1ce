"""The wire-bound measurements of docs/performance.md, and the model set up to predict them."""

from dataclasses import dataclass, replace

from .call import MIB, Call, Collective
from .inputs import Inputs
from .transports import over_nccl_us, speed_up

GATHER, SCATTER, REDUCE = Collective
SIZE = 256 * MIB


@dataclass(frozen=True)
class Measurement:
    call: Call
    baseline_ms: float  # NCCL's own collective, on SIZE bytes.
    # Speed-ups: with the two NCCL settings, with its defaults, and against an all-to-all.
    tuned: float
    defaults: float | None = None
    all_to_all: float | None = None


MEASUREMENTS = (
    Measurement(Call(GATHER, 2, SIZE), 72.6, 1.87, 1.87),
    Measurement(Call(GATHER, 4, SIZE), 218.0, 1.78, 1.78),
    Measurement(Call(GATHER, 2, 64 * MIB), 72.6, 1.60),
    Measurement(Call(SCATTER, 2, SIZE), 73.5, 2.72, 1.59, 1.86),
    Measurement(Call(SCATTER, 4, SIZE), 178.2, 3.23, 1.49, 1.84),
    Measurement(Call(REDUCE, 2, SIZE), 145.4, 2.26, 1.72, 1.90),
    Measurement(Call(REDUCE, 4, SIZE), 326.3, 2.22, 1.53, 1.77),
    Measurement(Call(SCATTER, 2, SIZE, width=4), 73.4, 5.14),
    Measurement(Call(SCATTER, 4, SIZE, width=4), 326.3, 10.66),
)


def fitted_gbps(measurement: Measurement) -> float:
    """The link rate at which a ring takes the baseline's time. No FP8 figure enters it."""
    call = measurement.call
    laps = 2 if call.collective is REDUCE else 1
    return laps * SIZE * (call.ranks - 1) / call.ranks / measurement.baseline_ms / 1e6


def predicted(inputs: Inputs, measurement: Measurement) -> float:
    """The speed-up of ranks that take turns on one GPU, and have no switch to sum for them."""
    loopback = replace(
        inputs,
        nvlink_gbps=fitted_gbps(measurement),
        switch_share=0,
        copy_gbps=inputs.copy_gbps / measurement.call.ranks,
    )
    return speed_up(loopback, measurement.call, over_nccl_us)
