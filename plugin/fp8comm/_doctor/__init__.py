"""`python -m fp8comm`: describes this installation, tests it, and says how to mend it."""

import argparse
import math
import os

from fp8comm._doctor import installation, self_test, variables
from fp8comm._doctor.report import Report

_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
}


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 3600:
        raise argparse.ArgumentTypeError(f"it is {text!r}; it takes seconds above 0, up to 3600")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fp8comm",
        description="Describes this installation, tests it, and says how to mend it.",
        epilog="To learn whether FP8 pays on your ranks, run: torchrun ... -m fp8comm bench",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120,
        metavar="SECONDS",
        help="for the self-test of each device (default: %(default)s)",
    )
    timeout = parser.parse_args().timeout
    os.environ.update(_LOOPBACK)
    os.environ.pop("NCCL_COMM_ID", None)

    report = Report()
    installation.versions(report)
    devices = installation.devices(report)
    installation.transports(report)
    variables.check(report)
    for device in devices:
        self_test.run(report, device, timeout)
    return report.conclude()
