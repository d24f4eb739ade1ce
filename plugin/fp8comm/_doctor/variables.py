"""Checks the names and values of the FP8COMM_ variables."""

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from _fp8comm_entry import VARIABLE, requested
from fp8comm import _C
from fp8comm._compat.process_groups import HashStore
from fp8comm._doctor.report import Report
from fp8comm._variable.parse import parse

PREFIX = "FP8COMM_"
OF_THE_CORE = ("CHECK", "CHUNK_BYTES", "DETERMINISTIC", "HOST_ISA", "RANKS_PER_NODE", "TRANSPORT")
KNOWN = sorted([*OF_THE_CORE, VARIABLE.removeprefix(PREFIX)])
_OF_THE_TESTS = ("FP8COMM_BUILD_DIR", "FP8COMM_TEST_")
_OF_CMAKE = ("CUDA", "INSTALL", "MPI", "NCCL", "PERF", "PLUGIN", "TESTS")


def _mend_name(name: str) -> str:
    stem = name.upper().removeprefix(PREFIX)
    if stem in _OF_CMAKE:
        return "unset it; it is an option of CMake"
    if close := difflib.get_close_matches(stem, KNOWN, n=1):
        return f"did you mean {PREFIX}{close[0]}?"
    return f"unset it, or use one of {', '.join(PREFIX + known for known in KNOWN)}"


@contextmanager
def _group_of_one() -> Iterator[dist.ProcessGroup]:
    dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        assert dist.group.WORLD is not None
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def _remove_refused(names: list[str]) -> dict[str, str]:
    """Unsets those whose values the core refuses, and returns its reasons."""
    reasons: dict[str, str] = {}
    with _group_of_one() as group:
        # A communicator reads them all, and stops at the first that is wrong.
        for _ in names:
            try:
                _C.Communicator(group)
            except (ValueError, NotImplementedError) as error:
                name = next(name for name in names if f"{name} is" in str(error))
                reasons[name] = str(error)
                del os.environ[name]
    return reasons


def check(report: Report) -> None:
    """Afterwards the environment holds no wrong value, so that the self-test can run."""
    given = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.upper().startswith(PREFIX) and not name.startswith(_OF_THE_TESTS)
    }
    if not given:
        return
    report.section("Variables")
    known = [PREFIX + stem for stem in KNOWN if PREFIX + stem in given]
    reasons = _remove_refused(known)
    try:
        if (request := requested()) is not None:
            parse(request)
    except ValueError as error:
        reasons[VARIABLE] = str(error)
    # The self-test wraps no model, and its ranks would complain of that.
    os.environ.pop(VARIABLE, None)
    for name, value in given.items():
        if name not in known:
            report.failure(name, "fp8comm reads no such variable", _mend_name(name))
        elif name in reasons:
            report.failure(name, reasons[name], "correct it or unset it")
        else:
            report.fact(name, value)
