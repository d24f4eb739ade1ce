"""What the surviving rank gets when the other stalls, skips the call, or is killed."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from signal import SIGABRT, SIGKILL, SIGSTOP

import pytest
import torch

import lost_rank
from lost_rank import Case, compress, ddp_backward, fsdp_backward, fsdp_forward, gather

SLACK = 2
# By default the watchdog sleeps for a minute before it acts, to let the flight recorder dump.
PROMPT = {
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_FR_BUFFER_SIZE": "0",
}
CLEAN_UP = PROMPT | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
NO_HANDLING = PROMPT | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
BLOCKING = PROMPT | {"TORCH_NCCL_BLOCKING_WAIT": "1"}
PEER = {"FP8COMM_TRANSPORT": "peer", "FP8COMM_CHUNK_BYTES": "4M"}
FEW = (gather, fsdp_backward, ddp_backward)

RAISING = [
    Case("stalled", "cpu", SIGSTOP, 0.5),
    Case("skipped", "cpu", None, 0.5),
    Case("killed", "cpu", SIGKILL, 0.5),
    Case("peer-stalled", "cpu", SIGSTOP, 1.5, PEER, FEW),
    Case("peer-killed", "cpu", SIGKILL, 2, PEER, FEW),
    Case("peer-aborted", "cpu", None, 0.5, PEER, (gather, compress, fsdp_forward), aborts=True),
    Case("blocking-skipped", "cuda", None, 0.5, BLOCKING),
]
QUEUED = [
    Case("clean-up-stalled", "cuda", SIGSTOP, 0.5, CLEAN_UP),
    Case("clean-up-killed", "cuda", SIGKILL, 0.5, CLEAN_UP, FEW),
    Case("aborted-skipped", "cuda", None, 0.5, NO_HANDLING, FEW, aborts=True),
    Case("peer-stalled", "cuda", SIGSTOP, 3, CLEAN_UP | PEER, (gather, fsdp_backward)),
]
FATAL = [Case("default-stalled", "cuda", SIGSTOP, 0.5, PROMPT, (gather,))]


def each_of(cases):
    needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    parameters = [
        pytest.param(c, id=f"{c.device}-{c.name}", marks=[needs_gpu] if c.device == "cuda" else [])
        for c in cases
    ]
    return pytest.mark.parametrize("case", parameters)


@pytest.fixture(scope="module")
def report_of(request, tmp_path_factory):
    """Runs a device's selected cases together, since they mostly wait."""
    ours = [item for item in request.session.items if item.module is request.module]
    selected = [item.callspec.params["case"] for item in ours]

    @functools.cache
    def reports(device):
        cases = [case for case in selected if case.device == device]
        folders = [tmp_path_factory.mktemp(case.name) for case in cases]
        with ThreadPoolExecutor(len(cases)) as threads:
            done = threads.map(lost_rank.run, cases, folders)
            return {case.name: report for case, report in zip(cases, done, strict=True)}

    return lambda case: reports(case.device)[case.name]


def expect_survival(case, report, kinds):
    # NCCL's abort alone takes up to a second, and more on a GPU that many processes share.
    slack = SLACK if case.device == "cpu" else 3 * SLACK
    limit = case.timeout + slack
    at_once = case.timeout if case.device == "cpu" or case.by_peers else slack
    problems = [] if report.exit_code == 0 else ["rank 0 did not exit cleanly"]
    for way, (first, later) in report.outcomes.items():
        checks = {
            f"the call must give one of {kinds}": first.kind in kinds,
            "its error must name the call": "NaN" in kinds or re.search(r"\w #\d+", first.text),
            f"it must end within {limit} s": first.seconds < limit,
            "a later call must raise": later.kind == "DistBackendError",
            "a later call must not wait": later.seconds < at_once,
            "it must not blame a mismatch": case.aborts or "differ in" not in later.text,
        }
        problems += [f"{way}: {rule}" for rule, holds in checks.items() if not holds]
    if problems or report.trouble:
        pytest.fail("\n".join([*problems, str(report)]), pytrace=False)


@each_of(RAISING)
def test_a_call_that_blocks_raises(case, report_of):
    expect_survival(case, report_of(case), ["DistBackendError"])


@each_of(QUEUED)
def test_a_queued_call_gives_nan_and_the_next_raises(case, report_of):
    expect_survival(case, report_of(case), ["NaN", "DistBackendError"])


@each_of(FATAL)
def test_by_default_the_watchdog_ends_the_process(case, report_of):
    report = report_of(case)
    if report.outcomes or report.exit_code != -SIGABRT:
        pytest.fail(f"rank 0 must end by SIGABRT, with no result\n{report}", pytrace=False)
