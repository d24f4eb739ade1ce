#!/usr/bin/env python3
"""Measures the error of scaled reductions in host memory, and the bytes that leave a node.

The exit status is 1 if a figure misses its target.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

MPIRUN = Path(__file__).resolve().parents[2] / "cmake/mpirun-local"
COLLECTIVES = ("reduce_scatter", "all_reduce")
# By nodes and ranks of each: a simulation's relative errors, for block e4m3 on Gaussian data.
SIMULATED = {
    (1, 2): (0.018, 0.031),
    (1, 4): (0.022, 0.034),
    (1, 8): (0.024, 0.035),
    (2, 2): (0.026, 0.036),
    (2, 4): (0.029, 0.039),
}
ERROR_MARGIN = 0.05
MOST_OFF_NODE = 0.53


def sweep(program: Path, nodes: int, ranks: int, output: Path) -> None:
    flags = f"--transport mpi --collective {','.join(COLLECTIVES)} --ranks-per-node {ranks}"
    flags += " -b 2M -e 2M -n 1 -w 0 -T 60 --skip-in-place --overcommit"
    command = [str(MPIRUN), str(nodes * ranks), str(program), *flags.split(), "-J", str(output)]
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) != 0:
        sys.exit(f"accuracy.py: this failed: {' '.join(command)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="fp8comm-perf")
    parser.add_argument("results", type=Path, help="a folder for its JSON")
    arguments = parser.parse_args()

    print("# Relative L2 error on 2 MiB of bf16, block e4m3. off-node is a share of a bf16 ring's.")
    print("nodes x ranks  collective       error  simulated  ratio  in bf16  off-node")
    missed = False
    for (nodes, ranks), targets in SIMULATED.items():
        output = arguments.results / f"accuracy-{nodes}x{ranks}.json"
        sweep(arguments.program, nodes, ranks, output)
        for collective, target in zip(COLLECTIVES, targets, strict=True):
            (row,) = json.loads(output.with_suffix(f".{collective}.json").read_text())["results"]
            ratio, share = row["error"] / target, row["internode_share"]
            met = abs(ratio - 1) <= ERROR_MARGIN and (nodes == 1 or 0 < share <= MOST_OFF_NODE)
            missed |= not met
            print(
                f"{nodes:5} x {ranks:<5}  {collective:14}  {row['error']:.4f}  {target:9.3f}"
                f"  {ratio:.3f}  {row['baseline_error']:7.4f}"
                f"  {'N/A' if share is None else f'{share:.4f}':>8}{'' if met else '  MISSED'}"
            )
    if missed:
        sys.exit(
            f"accuracy.py: an error is not within {ERROR_MARGIN:.0%} of the simulated one,"
            f" or off-node is above {MOST_OFF_NODE}"
        )


if __name__ == "__main__":
    main()
