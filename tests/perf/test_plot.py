import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from json_fields import fields

PLOT = Path(__file__).resolve().parents[2] / "perf/plot.py"
SAMPLE = Path(__file__).with_name("format_1.json")


def plot(*arguments, **environment):
    return subprocess.run(
        [sys.executable, PLOT, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_format_1_opens(tmp_path):
    result = plot(SAMPLE, "-o", tmp_path / "plot.svg")
    assert result.returncode == 0, result.stderr
    picture = (tmp_path / "plot.svg").read_text()
    assert "all_gather both block e4m3fn, bfloat16, 2 rank(s) over mpi" in picture
    assert "Host memory" in picture


def test_a_fresh_sweep_keeps_every_field_of_format_1_and_plots(perf):
    run = perf().succeeded()
    assert run.report["format_version"] == 1
    assert fields(json.loads(SAMPLE.read_text())) <= fields(run.report)
    assert plot(run.json_path, SAMPLE).returncode == 0
    assert run.json_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_only_rows_that_went_by_peer_memory_are_labelled_so(perf, tmp_path):
    run = perf("--peer", "--collective", "all_gather,all_to_all").succeeded()
    files = sorted(run.json_path.parent.glob("*.json"))
    assert plot(*files, "-o", tmp_path / "plot.svg").returncode == 0
    picture = (tmp_path / "plot.svg").read_text()
    recipe = "both block e4m3fn, bfloat16, 2 rank(s)"
    assert f"all_gather {recipe} over peer memory, against mpi" in picture
    assert f"all_to_all {recipe} over mpi" in picture


def test_a_sweep_without_speedups_plots_and_says_why(tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["environment"]["incomparable"] = "ranks share a GPU"
    for row in document["results"]:
        row["out_of_place"]["speedup"] = None
    path = tmp_path / "shared.json"
    path.write_text(json.dumps(document))
    result = plot(path, "-o", tmp_path / "plot.svg")
    assert result.returncode == 0, result.stderr
    assert "shared.json has no speed-up: ranks share a GPU" in (tmp_path / "plot.svg").read_text()


def test_it_needs_neither_pytorch_nor_the_package(tmp_path):
    for name in ("torch", "fp8comm"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    result = plot(SAMPLE, "-o", tmp_path / "plot.png", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr


def changed(**replacements):
    return json.dumps(json.loads(SAMPLE.read_text()) | replacements)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("# size count type", "not JSON"),
        ("[1, 2]", "no 'format_version'"),
        (changed(format_version=2), "format_version is 2; this reads 1"),
        (changed(results=[]), "'results' is empty"),
        (changed(results=[{"type": "half", "size": "8M"}]), "'results.0.size' is \"8M\""),
    ],
    ids=["absent", "table", "other", "newer", "empty", "mistyped"],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    path = tmp_path / "bad.json"
    if text is not None:
        path.write_text(text)
    result = plot(path)
    assert result.returncode == 1
    assert result.stderr.startswith(f"plot.py: {path}: ")
    assert words in result.stderr
    assert not path.with_suffix(".png").exists()
