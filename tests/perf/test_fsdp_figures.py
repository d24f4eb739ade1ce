"""The arithmetic of the FSDP benchmarks. `perf/fsdp/bench.sh --tiny` tries the scripts."""

import json
import re
from dataclasses import astuple

import pytest
import torch

import curves
import report
import source_text
import traces
import unshard
from byte_model import ByteModel
from contenders import OURS
from loss import FULL, RUNS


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


def losses(excess):
    """bf16's seeds are 50% apart, which only a comparison of paired seeds can see past."""
    return [
        {"variant": variant, "seed": seed, "plan": {}, "text_sha256": "a"}
        | {
            key: [(2 + seed) * batch * factor for batch in (0.5, 1.5)]
            for key, factor in zip(curves.WEIGHTS, excess[variant], strict=True)
        }
        for variant, seed in RUNS
    ]


def write(path, runs):
    path.write_text("".join(json.dumps(run) + "\n" for run in runs))
    return path


def test_losses_are_judged_by_paired_seeds(tmp_path):
    excess = {
        "bf16": (1, 1),
        "auto": (1.003, 1.001),
        "fp6+fp4": (1.004, float("nan")),
        "keep_fp8": (1.006, 1.004),
        "control": (1.02, 1.004),
        "coarse-control": (1.02, 1.02),
    }
    finished = [run for run in losses(excess) if (run["variant"], run["seed"]) != ("auto", 0)]
    runs = curves.read(write(tmp_path / "loss.jsonl", finished))
    results = report.Report(tmp_path / "loss.json", tiny=False)
    curves.tabulate(runs, results)
    curves.judge(runs, results)
    assert results.close() == 1
    saved = json.loads(results.path.read_text())
    assert {
        target["name"].split(" weights")[0]: target["verdict"] for target in saved["targets"]
    } == {
        "auto, gathered": "MISSED",
        "auto, saved": "met",
        "fp6+fp4, gathered": "met",
        "fp6+fp4, saved": "MISSED",
        "keep_fp8, gathered": "MISSED",
        "keep_fp8, saved": "met",
        "control, gathered": "met",
        "control, saved": "MISSED",
        "coarse-control, gathered": "met",
        "coarse-control, saved": "met",
    }
    assert saved["bf16_spread_percent"] == pytest.approx(50)
    assert list(saved["failures"]) == ["auto:0"]


@pytest.mark.parametrize(
    ("second", "complaint"),
    [({}, "bf16:0 twice"), ({"seed": 1, "text_sha256": "b"}, "another text_sha256")],
)
def test_runs_that_cannot_be_compared_are_refused(tmp_path, second, complaint):
    first = {"variant": "bf16", "seed": 0, "plan": {}, "text_sha256": "a"}
    with pytest.raises(ValueError, match=complaint):
        curves.read(write(tmp_path / "loss.jsonl", [first, first | second]))


def test_the_loss_benchmarks_size():
    with torch.device("meta"):
        assert sum(p.numel() for p in ByteModel(FULL.shape).parameters()) >= 50e6
    assert FULL.steps * FULL.ranks * FULL.batch * FULL.shape.length >= 100e6


def test_text_is_held_out_by_file_and_never_repeated(tmp_path):
    for file in range(20):
        lines = ["a licence", *(f"file {file:02} part {part}" for part in range(5))]
        (tmp_path / f"{file}.py").write_text("\n\n".join(lines))
    text = source_text.read([tmp_path], 1000, 400)
    assert (len(text.training), len(text.held_out)) == (1000, 400)
    assert (text.training + text.held_out).count(b"a licence") == 1
    trained, held_out = (re.findall(rb"file (\d\d)", part) for part in astuple(text))
    assert trained != sorted(trained)
    assert held_out
    assert set(trained).isdisjoint(held_out)
    with pytest.raises(ValueError, match="install more"):
        source_text.read([tmp_path], 1000, 1000)
