from fp8comm import _C


class Work:
    """A handle on a call made with async_op. Dropping it cancels nothing."""

    __slots__ = ("_work",)

    def __init__(self, work: _C.Work) -> None:
        self._work = work

    def wait(self) -> bool:
        """Orders the current stream after the call, without blocking the host."""
        self._work.wait()
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()
