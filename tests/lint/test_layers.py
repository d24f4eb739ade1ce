"""The check of `make lint` that includes point only downwards."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / ".ci/layers.py"
HEADERS = [
    "include/fp8comm/a.hpp",
    "kernels/a.hpp",
    "src/plan/a.hpp",
    "src/execute/a.hpp",
    "src/bridge/a.hpp",
    "plugin/csrc/ops/a.hpp",
    "tests/a.hpp",
]


def run(root):
    return subprocess.run(
        [sys.executable, SCRIPT, root], capture_output=True, text=True, check=False, timeout=60
    )


def check(root, source, include):
    for name, text in {**dict.fromkeys(HEADERS, ""), source: f"\n#include {include}\n"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return run(root)


@pytest.mark.parametrize(
    ("source", "include"),
    [
        ("kernels/cuda/b.cu", '"kernels/a.hpp"'),
        ("kernels/b.cpp", "<vector>"),
        ("src/execute/b.cpp", '"src/plan/a.hpp"'),
        ("src/bridge/b.cpp", '"kernels/a.hpp"'),
        ("plugin/csrc/fsdp/b.cpp", '"src/bridge/a.hpp"'),
        ("plugin/csrc/fsdp/b.cpp", '"fp8comm/a.hpp"'),
        ("plugin/csrc/fsdp/b.cpp", '"plugin/csrc/ops/a.hpp"'),
    ],
)
def test_a_downward_include_passes(tmp_path, source, include):
    result = check(tmp_path, source, include)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "include", "target"),
    [
        ("include/fp8comm/b.hpp", '"kernels/a.hpp"', "kernels/a.hpp"),
        ("kernels/cuda/b.cuh", '"src/plan/a.hpp"', "src/plan/a.hpp"),
        ("src/plan/b.cpp", "<src/execute/a.hpp>", "src/execute/a.hpp"),
        ("src/plan/b.cpp", '"../execute/a.hpp"', "src/execute/a.hpp"),
        ("src/fsdp/b.cpp", '"src/bridge/a.hpp"', "src/bridge/a.hpp"),
        ("src/fsdp/b.cpp", '"tests/a.hpp"', "tests/a.hpp"),
        ("plugin/csrc/ops/b.cpp", '"src/plan/a.hpp"', "src/plan/a.hpp"),
        ("plugin/csrc/ops/b.cpp", '"kernels/a.hpp"', "kernels/a.hpp"),
    ],
)
def test_any_other_is_named_with_its_line(tmp_path, source, include, target):
    result = check(tmp_path, source, include)
    assert result.returncode == 1
    assert result.stderr.startswith(f"{source}:2: includes {target};")


def test_a_new_folder_needs_a_layer(tmp_path):
    result = check(tmp_path, "src/new/b.cpp", "<vector>")
    assert result.returncode == 1
    assert result.stderr.startswith("src/new/b.cpp:")


def test_a_folder_without_sources_does_not_pass(tmp_path):
    assert run(tmp_path).returncode == 2
