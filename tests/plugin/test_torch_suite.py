"""PyTorch's own tests of torch.distributed, on backend "fp8": see torch_suite.py."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

# What `torch_suite.py gloo` passes, on PyTorch 2.11 and on 2.16.
PASSED_BY_GLOO = 111


def run_suite(output):
    command = [sys.executable, Path(__file__).with_name("torch_suite.py"), "fp8", output]
    with subprocess.Popen(command, start_new_session=True) as runner:
        try:
            assert runner.wait() == 0, "the runner failed; see the captured stderr"
        except BaseException:
            # Its ranks would outlive it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)
            raise
    return json.loads(output.read_text())


@pytest.mark.skipif(not importlib.util.find_spec("expecttest"), reason="needs expecttest")
def test_it_passes_all_that_gloo_passes(tmp_path):
    results = run_suite(tmp_path / "outcomes.json")

    def those(wanted):
        return {name: detail for name, (outcome, detail) in results.items() if outcome == wanted}

    if failed := those("failed"):
        pytest.fail("\n".join(f"{name}: {text}" for name, text in failed.items()), pytrace=False)
    for name in those("passed renamed"):
        assert name.startswith(("test_monitored_barrier_", "test_ddp_logging_data_"))
    assert len(those("passed") | those("passed renamed")) >= PASSED_BY_GLOO
