import torch

from fp8comm import _C


class Work:
    """A handle on a call made with async_op. Dropping it cancels nothing."""

    __slots__ = ("_device", "_work")

    def __init__(self, work: _C.Work, device: torch.device) -> None:
        self._work, self._device = work, device

    def wait(self) -> bool:
        """Orders the current stream after the call, without blocking the host."""
        self._work.wait(self._device)
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()
