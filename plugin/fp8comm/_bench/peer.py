"""Finds out whether the ranks can use peer memory."""

import os
import re
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm._bench.cases import COLUMNS, GATHER, Case
from fp8comm._bench.job import Job

_STDERR = 2
_NOTICE = re.compile(r"fp8comm: .* and not peer memory, on [^:]*: (.*)\n")


def _notice_of(call: Callable[[], object]) -> str | None:
    """The core gives its reason only on rank 0's stderr. All else that lands there is passed on."""
    sys.stderr.flush()
    original = os.dup(_STDERR)
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        os.dup2(captured.fileno(), _STDERR)
        try:
            call()
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            captured.seek(0)
            text = captured.read()
            sys.stderr.write(_NOTICE.sub("", text))
    found = _NOTICE.search(text)
    return found[1] if found else None


def obstacle(job: Job, group: dist.ProcessGroup) -> str | None:
    """Collective. Makes the first call of a group that asks for peer memory.

    Returns None on every rank if that went by it, and otherwise a text, which on rank 0 says why.
    """
    x = torch.ones(1, COLUMNS, dtype=torch.bfloat16, device=job.device)

    def gather() -> None:
        Case(GATHER, "block", peer=True).run(x, group).cpu()

    reason = None
    if job.rank == 0:
        reason = _notice_of(gather)
    else:
        gather()
    if job.least(_groups.communicator(group).stats().peer_collectives) > 0:
        return None
    return f"the ranks cannot use it, since {reason or 'a gather kept to the usual transport'}"
