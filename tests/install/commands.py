import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD_SECONDS = 3600


def run(*command, cwd=None, env=None, fails=False, timeout=BUILD_SECONDS):
    """Returns all that it printed. A variable that `env` sets to None is unset."""
    environment = os.environ | (env or {})
    result = subprocess.run(
        command,
        cwd=cwd,
        env={name: value for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert (result.returncode != 0) == fails, result.stdout
    return result.stdout


def unwrapped(text):
    """CMake breaks its messages into lines."""
    return " ".join(text.split())
