"""The time limit, which holds even if a call never returns."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from fp8comm._bench.options import RefusalError

# Work is planned to end at this share of the limit, since its cost is only estimated.
_PLANNED_SHARE = 0.85
# The other ranks outlast rank 0 by so many seconds, since their exit would cut its report short.
_GRACE = 8


class Deadline:
    """Within it, a thread ends the process at the limit.

    report: called at most once: by conclude() with None, or at the limit with what overran.
    """

    def __init__(self, seconds: float, rank: int, report: Callable[[str | None], None]) -> None:
        # What this rank is doing, for the message of a hang or an exception.
        self.activity = "starting"
        self._seconds, self._rank, self._report = seconds, rank, report
        self._start = time.perf_counter()
        self._lock = threading.Lock()
        self._has_reported = False
        self._timer = threading.Timer(seconds + (_GRACE if rank else 0), self._expire)
        self._timer.daemon = True

    def __enter__(self) -> "Deadline":
        self._timer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._timer.cancel()
        if isinstance(error, Exception) and not isinstance(error, RefusalError):
            print(f"fp8comm bench: rank {self._rank} failed while {self.activity}", file=sys.stderr)

    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    def time_left(self) -> float:
        """The seconds of work that may still be planned."""
        return _PLANNED_SHARE * self._seconds - self.elapsed()

    def conclude(self) -> None:
        with self._lock:
            self._has_reported, self.activity = True, "shutting down"
            self._report(None)

    def _expire(self) -> None:
        overrun = (
            f"after {self._seconds:g} s, rank {self._rank} was still {self.activity}. A rank is "
            "missing, a call hangs, or the link needs a larger --seconds"
        )
        try:
            self._lock.acquire()
            if self._rank or self._has_reported:
                print(f"fp8comm bench: {overrun}", file=sys.stderr, flush=True)
            else:
                self._report(overrun)
        except Exception:
            traceback.print_exc()
        finally:
            # No exception can reach a thread that waits inside a collective.
            os._exit(1)
