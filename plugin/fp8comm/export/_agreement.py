"""Lets the ranks that share a model fail together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from fp8comm import _groups
from fp8comm.export._shard import Shard

_MESSAGE_BYTES = 512


class Agreement:
    """Collective, among all the ranks of the shards' meshes. Without a mesh, it sends nothing."""

    def __init__(self, operation: str, shards: Sequence[Shard]) -> None:
        self._operation = operation
        self._devices = {group: shard.device for shard in shards for group in shard.groups}
        rank = dist.get_rank() if self._devices else 0
        self._first = -self._greatest([-rank])[0]
        self.is_first = rank == self._first

    def _greatest(self, numbers: list[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        for group, device in self._devices.items():
            values = values.to(device)
            _groups.communicator(group).all_reduce_max(values)
        return values.tolist()

    def _tell(self, text: str) -> str:
        sent = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        return bytes(self._greatest(list(sent))).rstrip(b"\0").decode(errors="replace")

    @contextmanager
    def on_outcome(self) -> Iterator[None]:
        """Around work that only the first rank does. If that raises, so do the others."""
        try:
            yield
        except Exception as error:
            self._tell(f"{type(error).__name__}: {error}")
            raise
        if failure := self._tell(""):
            raise RuntimeError(
                f"{self._operation}: rank {self._first}, which writes, failed with {failure}"
            )
