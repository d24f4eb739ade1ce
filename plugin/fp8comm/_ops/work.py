import torch

from fp8comm import _C
from fp8comm._compat.tracing import is_traced


class _StreamEvent:
    """An event behind all that is queued on a GPU's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.current_stream(device).record_event()

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def is_completed(self) -> bool:
        return bool(self._event.query())


class Work:
    """A handle on a call made with async_op. Dropping it cancels nothing."""

    __slots__ = ("_work",)

    def __init__(self, work: _C.Work | _StreamEvent | None) -> None:
        self._work = work

    def wait(self) -> bool:
        """Orders the current stream after the call, without blocking the host."""
        if self._work is not None:
            self._work.wait()
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()


def work_of_operator(x: torch.Tensor) -> Work:
    """An operator runs on the current stream, and a traced one leaves nothing to wait for."""
    return Work(_StreamEvent(x.device) if x.is_cuda and not is_traced() else None)
