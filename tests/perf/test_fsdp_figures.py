"""The arithmetic of the FSDP benchmarks. `perf/fsdp/bench.sh --tiny` tries the scripts."""

import json

import pytest

import curves
import report
import traces
import unshard
from contenders import OURS
from loss import RUNS


def test_the_gathers_copies_are_left_out():
    def event(category, name, start, duration, correlation=None):
        arguments = {"correlation": correlation}
        return {"cat": category, "name": name, "ts": start, "dur": duration, "args": arguments}

    events = [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", "ours", 0, 100),
        event("user_annotation", "theirs", 200, 100),
        event("cpu_op", "c10d::_allgather_base_", 20, 20),
        *(event("cuda_runtime", "launch", start, 1, start) for start in (10, 30, 50, 210)),
        # The GPU runs behind the host, so only the time of the launch tells whose a kernel is.
        event("kernel", "quantize", 25, 20, 10),
        event("gpu_memcpy", "copy", 45, 10, 30),
        event("kernel", "dequantize", 55, 30, 50),
        event("gpu_memset", "launch not recorded", 90, 2, 60),
        event("kernel", "cast", 220, 5, 210),
    ]
    launches = [("quantize", 20), ("dequantize", 30), ("launch not recorded", 2)]
    assert traces.samples(events, "ours") == [traces.Sample(launches, copies=1, left_out=1)]


def test_the_floor_of_a_block():
    weights, norms = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 2 * 4096
    message = weights * 132 / 128 + 2 * norms
    shards, unsharded = 4 * (weights + norms) / 8, 2 * (weights + norms)
    moved = unshard.fewest_bytes(OURS["block"], unshard.LLAMA_3_8B)
    assert moved == pytest.approx(shards + message / 8 + message + unsharded)


def test_losses_are_judged_by_paired_seeds(tmp_path):
    excess = {None: 1, "block": 1.015, "tensor": 1.015, "row": 0.97, "tile": float("nan")}
    # The control, whose weights are fp4, misses by being no worse.
    excess |= {"fp6": 1.004, "fp4": 1.001}
    runs = {
        (contender.scaling, seed): {"final_loss": (2 + seed) * excess[contender.scaling]}
        for contender, seed in RUNS
        if contender.scaling != "mx"
    }
    results = report.Report(tmp_path / "loss.json", tiny=False)
    curves.judge(runs, results)
    assert results.close() == 1
    saved = json.loads(results.path.read_text())
    verdicts = {target["name"].split(",")[0]: target["verdict"] for target in saved["targets"]}
    assert verdicts == dict.fromkeys(("block", "row", "tile", "fp4"), "MISSED") | {
        "tensor": "met",
        "fp6": "met",
    }
    assert list(saved["failures"]) == ["fp8comm mx, seed 0"]
