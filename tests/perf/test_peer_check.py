"""perf/peer/check.sh, with stand-ins for the GPUs and the C++ tests, and its sweeps on the host."""

import os
import subprocess
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[2] / "perf/peer/check.sh"
COLLECTIVES = ["all_gather", "reduce_scatter", "all_reduce"]
ON_THE_HOST = '"$SWEEP" "$@" --transport mpi -b 1M -e 1M -n 1 -w 0'
PASSING = """
echo "$CUDA_VISIBLE_DEVICES $*" >"$NOTES/rank-$OMPI_COMM_WORLD_RANK"
[ "$OMPI_COMM_WORLD_RANK" != 0 ] || echo '[  PASSED  ] 7 tests.'
"""


@pytest.fixture
def check(program, tmp_path):
    """Each stand-in is the text of a shell script."""

    def run(gpus, env=None, tests=PASSING, sweep=ON_THE_HOST):
        listing = "".join(f"echo 'GPU {i}: Stand-in (UUID: GPU-{i}abc)'\n" for i in range(gpus))
        scripts = {"nvidia-smi": listing or "exit 9", "fp8comm-tests": tests, "fp8comm-perf": sweep}
        folder = tmp_path / "a build/bin"
        folder.mkdir(parents=True)
        for name, text in scripts.items():
            if text is not None:
                (folder / name).write_text(f"#!/bin/sh\n{text}\n")
                (folder / name).chmod(0o755)
        variables = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        variables["PATH"] = f"{folder}:{variables['PATH']}"
        variables |= {"SWEEP": str(program), "NOTES": str(tmp_path)}
        variables["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
        return subprocess.run(
            [CHECK, folder.parent, tmp_path / "results"],
            env=variables | (env or {}),
            capture_output=True,
            text=True,
            check=False,
            timeout=200,
        )

    return run


def verdict(result, status):
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout.split("== verdict\n")[1]


def notes(tmp_path):
    return [path.read_text().split() for path in sorted(tmp_path.glob("rank-*"))]


def test_each_rank_gets_its_own_gpu_and_the_verdict_compares_three_ways(check, tmp_path):
    text = verdict(check(3, {"FP8COMM_TRANSPORT": "peer"}), 0)
    assert [words[0] for words in notes(tmp_path)] == ["0,1,2", "1,2,0", "2,0,1"]
    assert notes(tmp_path)[0][-1] == "--gtest_filter=Ranks*peer_nccl"
    assert "PASSED: 7 tests and every result of the sweeps, with 3 ranks on 3 GPU(s)" in text
    assert (tmp_path / "results/verdict.txt").read_text() == text
    for line, name in zip(text.splitlines()[1:4], COLLECTIVES, strict=True):
        assert line.split()[:3] == [name, "1", "MiB"]
        wide, fp8, peer, *ratios = (float(cell.rstrip("x")) for cell in line.split()[3:])
        assert ratios == pytest.approx([wide / peer, fp8 / peer], rel=0.01, abs=0.01)
        for side, asked in (("peer", "true"), ("nccl", "false")):
            report = (tmp_path / f"results/{side}.{name}.json").read_text()
            assert f'"peer_memory": {asked}' in report


def test_only_the_visible_gpus_are_used(check, tmp_path):
    verdict(check(4, {"CUDA_VISIBLE_DEVICES": "3,GPU-1a,7,0"}, sweep=""), 0)
    assert [words[0] for words in notes(tmp_path)] == ["3,GPU-1a", "GPU-1a,3"]


def test_one_gpu_is_shared_and_gives_no_ratio(check, tmp_path):
    without_speedups = ON_THE_HOST + """ | awk '$3 == "bfloat16" { $15 = "N/A" } 1'"""
    text = verdict(check(1, sweep=without_speedups), 0)
    assert [words[0] for words in notes(tmp_path)] == ["0", "0"]
    assert [line.split()[-2:] for line in text.splitlines()[1:4]] == [["N/A", "N/A"]] * 3
    assert "nothing about NVLink" in text


@pytest.mark.parametrize(
    ("stand_ins", "words"),
    [
        ({"tests": "exit 1", "sweep": ""}, "tests ended with status 1"),
        ({"tests": "exit 124", "sweep": ""}, "tests did not end within 290 s"),
        ({"tests": PASSING.replace("7", "0"), "sweep": ""}, "tests were all skipped"),
        ({"sweep": f"{ON_THE_HOST} --ranks-per-node 1"}, "peer ended with status 1"),
        ({"sweep": f"{ON_THE_HOST} --collective all_to_all"}, "peer left some calls to NCCL"),
    ],
    ids=["failure", "timeout", "skipped", "obstacle", "not by peers"],
)
def test_a_failed_step_is_named_and_nothing_is_compared(check, stand_ins, words):
    (line,) = verdict(check(2, **stand_ins), 1).splitlines()
    assert line.startswith(f"FAILED: {words}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gpus": 0}, "no GPU is visible"),
        ({"gpus": 2, "env": {"CUDA_VISIBLE_DEVICES": ""}}, "no GPU is visible"),
        ({"gpus": 2, "env": {"CUDA_VISIBLE_DEVICES": "-1"}}, "no GPU is visible"),
        ({"gpus": 2, "tests": None}, "fp8comm-tests is missing"),
    ],
    ids=["no driver", "hidden", "invalid", "not built"],
)
def test_what_cannot_run_is_explained(check, arguments, words):
    result = check(**arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
