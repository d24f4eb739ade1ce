import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FP8COMM_BUILD_DIR", ROOT / "build/cpp")).resolve()
PRESETS = ["--transport", "mpi", "-b", "64K", "-e", "64K", "-n", "2", "-T", "60"]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    json_path: Path

    @property
    def table(self):
        """The cells of the lines that are not comments, less whatever NCCL_DEBUG adds."""
        lines = [line.split() for line in self.stdout.splitlines()]
        return [cells for cells in lines if cells and cells[0].isdigit()]

    @property
    def report(self):
        return json.loads(self.json_path.read_text())

    def report_of(self, collective):
        """Of a run that swept several."""
        return json.loads(self.json_path.with_suffix(f".{collective}.json").read_text())

    @property
    def complaint(self):
        """The one message of a run that failed."""
        assert self.status != 0, self.stdout
        messages = [line for line in self.stderr.splitlines() if line.startswith("fp8comm-perf: ")]
        assert len(messages) == 1, self.stderr
        return messages[0]

    def succeeded(self):
        assert self.status == 0, self.stdout + self.stderr
        return self


@pytest.fixture(scope="session")
def program():
    path = BUILD / "bin/fp8comm-perf"
    assert path.exists(), f"{path} is missing: run `make build`, or set FP8COMM_BUILD_DIR"
    return path


@pytest.fixture(scope="session")
def perf(program, tmp_path_factory):
    """Runs fp8comm-perf briefly, in host memory unless the flags choose otherwise."""

    def run(*flags, ranks=2, env=None, fault=None, faulty_ranks="1"):
        path = tmp_path_factory.mktemp("sweep") / "sweep.json"
        # Without these, mpirun lingers for two seconds after a rank has failed.
        launch = ["--mca", "odls_base_sigkill_timeout", "0"]
        if fault:
            launch += ["-x", f"LD_PRELOAD={BUILD / 'lib/libfp8comm_faulty_mpi.so'}"]
            launch += ["-x", f"FAULT={fault}", "-x", f"FAULTY_RANKS={faulty_ranks}"]
        command = [program, *PRESETS, "-J", path, *flags]
        result = subprocess.run(
            [ROOT / "cmake/mpirun-local", str(ranks), *launch, *command],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        return Run(result.returncode, result.stdout, result.stderr, path)

    return run
