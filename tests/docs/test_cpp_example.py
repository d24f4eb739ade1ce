"""docs/examples/train_fsdp.cpp learns as well in FP8 as in f32, and sends far less."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from manual import ROOT

BUILD = Path(os.environ.get("FP8COMM_BUILD_DIR", ROOT / "build/cpp"))


def test_fp8_trains_like_f32_on_a_quarter_of_the_bytes():
    program = BUILD / "bin/fp8comm-example-fsdp"
    assert program.exists(), f"{program} is missing: run `make build`, or set FP8COMM_BUILD_DIR"
    command = [ROOT / "cmake/mpirun-local", "3", program]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    # A line for each run, with its first loss, its last loss, and the megabytes sent.
    exact, fp8 = (list(map(float, re.findall(r"\d+\.\d+", line))) for line in printed.splitlines())
    assert exact[1] < exact[0] / 10
    assert fp8[0] == pytest.approx(exact[0], rel=0.02)
    assert fp8[1] == pytest.approx(exact[1], rel=0.08)
    # A byte for each element and an f32 scale for 128 of them, and the biases in f32.
    assert fp8[2] / exact[2] == pytest.approx((1 + 4 / 128) / 4, rel=0.05)
