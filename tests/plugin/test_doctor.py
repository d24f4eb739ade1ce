"""`python -m fp8comm`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fp8comm
from fp8comm import _built
from fp8comm._doctor import installation, self_test, variables
from fp8comm._doctor.report import Report

ROOT = Path(__file__).resolve().parents[2]


def doctor(folder, *flags, **environment):
    return subprocess.run(
        [sys.executable, "-m", "fp8comm", *flags],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=280,
        check=False,
    )


@pytest.fixture
def findings(capsys):
    """Runs one check, and gives its count of failures and what it printed."""

    def run(check, *arguments):
        report = Report()
        check(report, *arguments)
        return report.failures, capsys.readouterr().out

    return run


def test_a_sound_installation(tmp_path):
    result = doctor(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{torch.__version__}, with" in result.stdout
    for step in ("casts", "collectives", "peer memory"):
        assert len(re.findall(f"{step} +ok", result.stdout)) == 1 + torch.cuda.is_available()
    assert result.stdout.endswith("fp8comm works.\n")


def test_every_wrong_variable_is_named(tmp_path):
    result = doctor(
        tmp_path,
        CUDA_VISIBLE_DEVICES="",
        FP8COMM_CHUNK_BYTE="1M",
        fp8comm_check="1",
        FP8COMM_CUDA="ON",
        FP8COMM_ZZZ="1",
        FP8COMM_HOST_ISA="avx",
        FP8COMM_TRANSPORT="pear",
        FP8COMM_CHUNK_BYTES="lots",
        FP8COMM_CHECK="1",
        FP8COMM_ENABLE="grads=blok",
        FP8COMM_ENABLED="1",
        FP8COMM_TEST_HUGE="1",
    )
    assert result.returncode == 1
    for expected in (
        r"did you mean FP8COMM_CHUNK_BYTES\?",
        r"did you mean FP8COMM_CHECK\?",
        "an option of CMake",
        "use one of FP8COMM_CHECK, ",
        "'avx'.*auto, avx2, portable",
        "'pear'.*default, peer",
        "FP8COMM_CHUNK_BYTES is 'lots'",
        "FP8COMM_CHECK +1\n",
        "collectives +ok",
        "FP8COMM_ENABLE is 'grads=blok'.*block",
        r"did you mean FP8COMM_ENABLE\?",
        "9 checks failed",
    ):
        assert re.search(expected, result.stdout), result.stdout + result.stderr


def test_it_knows_every_variable_that_the_library_reads():
    folders = ("src", "kernels", "plugin/csrc")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.[ch]pp")]
    read = {name for path in sources for name in re.findall(r'"FP8COMM_(\w+)"', path.read_text())}
    assert read == set(variables.OF_THE_CORE)


@pytest.mark.parametrize(
    ("file", "text", "advice"),
    [
        ("_built.py", 'TORCH_VERSION = "2.3.4"', "against PyTorch 2.3.4.*--force-reinstall"),
        ("_C.so", "not a library", "does not load here.*_C.so.*--force-reinstall"),
        ("_built.py", None, "hold no extension.*pip install"),
    ],
)
def test_a_package_that_cannot_be_imported(tmp_path, file, text, advice):
    copy = tmp_path / "fp8comm"
    shutil.copytree(Path(fp8comm.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    if text is None:
        (copy / file).unlink()
    else:
        (copy / file).write_text(text)
    result = doctor(tmp_path, "--timeout", "5")
    assert result.returncode == 1
    assert re.search(advice, result.stderr), result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("architectures", "gpus", "advice"),
    [
        ("", [(9, 0)], "built without CUDA\n.*nvcc"),
        ("90", [(8, 0), (9, 0)], "built for architectures 90\n.*CUDAARCHS='80;90' pip install"),
        ("90-real", [(10, 0)], "CUDAARCHS='100'"),
        ("90a", [(10, 0)], "CUDAARCHS='100'"),
        ("100f", [(12, 0)], "CUDAARCHS='120'"),
        ("86", [(8, 0)], "CUDAARCHS='80'"),
        ("80", [(7, 5)], "needs sm_80"),
        ("80-real", [(8, 9)], None),
        ("80-real;90-virtual", [(8, 0), (12, 0)], None),
        ("90", [(10, 0)], None),
        ("100f", [(10, 3)], None),
        ("native", [(9, 0)], None),
    ],
)
def test_the_build_against_the_gpus(capsys, architectures, gpus, advice):
    report = Report()
    with (
        mock.patch.multiple(
            _built, CUDA_VERSION=architectures and "12.8", CUDA_ARCHITECTURES=architectures
        ),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: len(gpus),
            get_device_capability=gpus.__getitem__,
            get_device_name=lambda _: "A GPU",
        ),
    ):
        devices = installation.devices(report)
    assert (devices, report.failures) == ((["cpu"], 1) if advice else (["cpu", "cuda"], 0))
    assert re.search(advice or "cuda:0 +A GPU, sm_", capsys.readouterr().out)


def test_a_missing_entry_point(findings):
    with mock.patch.object(installation.metadata, "entry_points", return_value=[]):
        failures, printed = findings(installation.transports)
    assert failures == 1
    assert re.search("no entry point in torch.backends.*\n.*pip install", printed)


def test_entry_points_that_are_switched_off(findings, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    failures, printed = findings(installation.transports)
    assert failures == 0
    assert "warning: TORCH_DEVICE_BACKEND_AUTOLOAD" in printed


STAND_IN = """
import os, sys, time
rank, folder = sys.argv[2:4]
def passes(words):
    with open(f"{folder}/passed-{rank}", "a") as file:
        print(words, file=file)
"""


@pytest.mark.parametrize(
    ("script", "transport", "failures", "expected"),
    [
        ("time.sleep(60)", "default", 1, "casts +FAILED: no answer within 2 s\n.*--timeout"),
        (
            "passes('ok'); os.kill(os.getpid(), 9) if rank == '1' else time.sleep(60)",
            "default",
            1,
            "FAILED: rank 1 ended with signal 9",
        ),
        ("sys.exit('no kernel image is available')", "default", 1, "to mend: set CUDAARCHS"),
        ("passes('ok ok'); sys.exit('broken')", "default", 0, "peer memory +warning: .*\n +broken"),
        ("passes('ok ok unavailable')", "default", 0, "warning: it cannot run here"),
        ("passes('ok ok unavailable')", "peer", 1, "to mend: unset FP8COMM_TRANSPORT"),
    ],
)
def test_ranks_that_fail(findings, monkeypatch, script, transport, failures, expected):
    monkeypatch.setattr(self_test, "_RANK", ("-c", STAND_IN + script))
    monkeypatch.setenv("FP8COMM_TRANSPORT", transport)
    counted, printed = findings(self_test.run, "cpu", 2 if "no answer" in expected else 30)
    assert counted == failures
    assert re.search(expected, printed), printed


def test_it_says_why_peer_memory_cannot_run(findings, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("FP8COMM_RANKS_PER_NODE", "1")
    failures, printed = findings(self_test.run, "cpu", 120)
    assert failures == 0
    assert re.search("it cannot run here\n.*on the host: .*node", printed), printed
