import json
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "perf/plot_steps.py"
FSDP = {"stock bf16": [900, 300, 290], "torchao precomputed": [200], "fp8comm": [150]}
DDP = {"bf16_compress_hook": [250], "fp8comm": [200]}
TP = {"bf16: forward": [1200], "fp8comm block, Linear: forward": [400]}
RUNS = {
    "fsdp-step-2.json": {"step_ms": FSDP, "ranks": 4},
    "clients-ddp.json": {f"bucket_cap_mb={size}": {"step_ms": DDP} for size in (25, 200)},
    "clients-tp.json": {"ms": TP},
}


@pytest.fixture
def plot(tmp_path, monkeypatch):
    def run(runs):
        for name, figures in runs.items():
            document = {"setting": "Wire-bound: a GPU", "ranks": 2, "failures": {}} | figures
            (tmp_path / name).write_text(json.dumps(document))
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(tmp_path)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return (tmp_path / "steps.svg").read_text(encoding="utf-8")

    return run


def test_it_draws_medians_and_speed_ups_alike_each_time(plot):
    picture = plot(RUNS)
    for text in ("4 ranks", ">300 ms<", "150 ms, 2.00", "200 ms, 1.25", "1,200 ms", "400 ms, 3.00"):
        assert text in picture
    assert plot(RUNS) == picture


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"setting": "On the CPU"}, "the run was not wire-bound"),
        ({"failures": {"bf16": "no memory"}}, "the run failed for bf16"),
        ({"ms": {}}, "it has no 'bf16: forward'"),
    ],
)
def test_it_refuses_a_run_that_would_mislead(plot, change, complaint):
    with pytest.raises(SystemExit, match=f"clients-tp.json: {complaint}"):
        plot(RUNS | {"clients-tp.json": {"ms": TP} | change})


def test_it_names_a_missing_file(plot):
    with pytest.raises(SystemExit, match=r"fsdp-step-2\.json: No such file"):
        plot({})
