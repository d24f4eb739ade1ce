from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

BUILT_WITH_CUDA: bool

class Recipe:
    def __init__(
        self, scaling: str, dtype: torch.dtype, pow2: bool, stochastic: bool, seed: int, /
    ) -> None: ...

_Scaled = tuple[torch.Tensor, torch.Tensor, Recipe]

def scale_shape(shape: Sequence[int], recipe: Recipe, /) -> list[int]: ...
def quantize(output: _Scaled, x: torch.Tensor, amax: torch.Tensor | None, /) -> None: ...
def dequantize(output: torch.Tensor, x: _Scaled, /) -> None: ...
def cat(
    items: tuple[torch.Tensor, ...], dim: int, check: Callable[[int], None], /
) -> torch.Tensor: ...
def cat_scaled(items: Sequence[_Scaled], dim: int, /) -> tuple[torch.Tensor, torch.Tensor]: ...
def fill_empty(tensor: torch.Tensor, /) -> None: ...

class Stats:
    collectives: int
    original_bytes: int
    wire_bytes: int
    internode_bytes: int
    fallbacks: dict[str, int]
    def __add__(self, other: Stats, /) -> Stats: ...

def process_stats() -> Stats: ...

class Work:
    def is_completed(self) -> bool: ...
    def wait(self) -> None: ...

class Communicator:
    def __init__(self, group: c10d.ProcessGroup, /) -> None: ...
    def stats(self) -> Stats: ...
    def all_gather(
        self,
        whole: torch.Tensor | _Scaled,
        x: torch.Tensor | _Scaled,
        recipe: Recipe | None,
        dim: int,
        sizes: Sequence[int],
        async_op: bool,
        /,
    ) -> Work: ...
    def broadcast(
        self, x: torch.Tensor | _Scaled, recipe: Recipe | None, root: int, async_op: bool, /
    ) -> Work: ...
    def all_to_all(
        self,
        output: torch.Tensor | _Scaled,
        x: torch.Tensor | _Scaled,
        recipe: Recipe | None,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        async_op: bool,
        /,
    ) -> Work: ...
    def reduce_scatter(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        recipe: Recipe | None,
        op: str,
        sizes: Sequence[int],
        async_op: bool,
        /,
    ) -> Work: ...
    def all_reduce(
        self, x: torch.Tensor, recipe: Recipe | None, op: str, async_op: bool, /
    ) -> Work: ...

class Backend(c10d.Backend):
    @property
    def nccl(self) -> c10d.ProcessGroupNCCL | None: ...
    def stats(self) -> Stats: ...

def make_backend(
    store: c10d.Store,
    rank: int,
    size: int,
    global_ranks: Sequence[int],
    name: str,
    timeout: timedelta,
    nccl: c10d.Backend | None,
    /,
) -> Backend: ...
def convert_backend_to(nccl_class: type, /) -> None: ...
