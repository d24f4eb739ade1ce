"""Runs Python programs on the CPU, with or without FP8COMM_ENABLE."""

import os
import subprocess
import sys

from pool import LOOPBACK

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def run(*arguments, enable, cwd, check=True, **variables):
    """enable: the variable's value, or None to unset it."""
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment |= variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("FP8COMM_ENABLE", None)
    if enable is not None:
        environment["FP8COMM_ENABLE"] = enable
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], env=environment, cwd=cwd, **pipes) as job:
        try:
            stdout, stderr = job.communicate(timeout=240)
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            job.terminate()
    assert not check or job.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)
