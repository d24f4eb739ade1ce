#!/usr/bin/env python3
"""Plots the JSON that `fp8comm-perf -J` writes.

The code is the package's. It is run by its path, so that this needs neither PyTorch nor a build.
"""

import runpy
from pathlib import Path

if __name__ == "__main__":
    script = Path(__file__).resolve().parents[1] / "plugin/fp8comm/_bench/plot.py"
    runpy.run_path(str(script), run_name="__main__")
