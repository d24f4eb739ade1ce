from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch._C import _distributed_c10d as c10d

BUILT_WITH_CUDA: bool
# For each scaling: the rows and columns that share a scale (0 for all), and the scale's dtype.
SCALE_GROUPS: dict[str, tuple[int, int, torch.dtype]]

class Recipe:
    def __init__(
        self, scaling: str, format: str, pow2: bool, stochastic: bool, seed: int, /
    ) -> None: ...

_Scaled = tuple[torch.Tensor, torch.Tensor, Recipe]

def scale_shape(shape: Sequence[int], recipe: Recipe, /) -> list[int]: ...
def quantize(output: _Scaled, x: torch.Tensor, amax: torch.Tensor | None, /) -> None: ...
def dequantize(output: torch.Tensor, x: _Scaled, /) -> None: ...
def cat(
    items: tuple[torch.Tensor, ...], dim: int, check: Callable[[int], None], /
) -> torch.Tensor: ...
def cat_scaled(items: Sequence[_Scaled], dim: int, /) -> tuple[torch.Tensor, torch.Tensor]: ...
def capture_id(device: torch.device, /) -> int | None: ...
def can_use_side_stream(device: torch.device, /) -> bool: ...
def draw_rng_key(device: torch.device, /) -> torch.Tensor: ...
def fix_rng_key(key: torch.Tensor | None, offset: int, /) -> None: ...
def fill_empty(tensor: torch.Tensor, /) -> None: ...

# Codes and scales. kernels/operands.hpp has their layouts.
_Operand = tuple[torch.Tensor, torch.Tensor]

def cast_two_ways(
    x: torch.Tensor, upright: bool, transposed: bool, /
) -> tuple[_Operand | None, _Operand | None]: ...
def transpose_tiles(codes: torch.Tensor, scales: torch.Tensor, /) -> _Operand: ...
def current_stream_handle(tensor: torch.Tensor, /) -> int: ...

class SharedCast:
    def __init__(self, x: torch.Tensor, both_ways: bool, /) -> None: ...
    def refresh(self, x: torch.Tensor, /) -> None: ...
    @property
    def parts(self) -> list[torch.Tensor]: ...

def linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    trained: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    cast: SharedCast | None,
    /,
) -> torch.Tensor: ...

class Stats:
    collectives: int
    original_bytes: int
    wire_bytes: int
    internode_bytes: int
    peer_collectives: int
    fallbacks: dict[str, int]
    def __add__(self, other: Stats, /) -> Stats: ...

def process_stats() -> Stats: ...

class Work:
    def is_completed(self) -> bool: ...
    def wait(self) -> None: ...

class Communicator:
    def __init__(self, group: c10d.ProcessGroup, *, shares: bool = True) -> None: ...
    def stats(self) -> Stats: ...
    def connect_links(self, device: torch.device, /) -> None: ...
    def peer_obstacle(self, device: torch.device, /) -> str | None: ...
    def nodes(self) -> list[int]: ...
    def count_unquantized(self, size: int, scatters: bool, /) -> None: ...
    def count_fallbacks(self, reason: str, tensors: int, /) -> None: ...
    def all_gather(
        self,
        whole: torch.Tensor | _Scaled,
        x: torch.Tensor | _Scaled,
        recipe: Recipe | None,
        dim: int,
        sizes: Sequence[int],
        overflows: bool,
        async_op: bool,
        /,
    ) -> Work: ...
    def all_gather_codes(
        self, whole: _Scaled, x: torch.Tensor, dim: int, sizes: Sequence[int], /
    ) -> None: ...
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
        overflows: bool,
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
    def all_reduce_max(self, values: torch.Tensor, /) -> None: ...
    def all_reduce_list(
        self,
        tensors: Sequence[torch.Tensor],
        recipes: Sequence[Recipe | None],
        op: str,
        /,
    ) -> Work: ...

class Parameter:
    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dim: int,
        shard_dtype: torch.dtype,
        dtype: torch.dtype,
        *,
        exemption: str = "",
        keep_fp8: bool = False,
        amax_peers: Sequence[Communicator] = (),
    ) -> None: ...

def fallback_reason(
    shape: Sequence[int], source: torch.dtype, dtype: torch.dtype, exemption: str, recipe: Recipe, /
) -> str: ...
def unshard_bytes(
    parameters: Sequence[Parameter], ranks: int, recipe: Recipe, kept: Recipe | None, /
) -> int: ...
def reduce_scatter_bytes(parameters: Sequence[Parameter], ranks: int, recipe: Recipe, /) -> int: ...
def all_reduce_bytes(
    gradients: Sequence[tuple[Sequence[int], torch.dtype, str]], ranks: int, recipe: Recipe, /
) -> int: ...

class PendingWeights: ...

class WeightGather:
    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        unit: str,
        parameters: Sequence[Parameter],
        recipe: Recipe,
        kept: Recipe | None,
        /,
    ) -> None: ...
    @property
    def wants_peer_memory(self) -> bool: ...
    def start(
        self,
        shards: Sequence[torch.Tensor],
        stream: torch.Stream | None,
        outputs: Sequence[torch.Tensor],
        scales: dict[int, torch.Tensor] = ...,
    ) -> PendingWeights: ...
    def finish(
        self,
        pending: PendingWeights,
        outputs: Sequence[torch.Tensor],
        scales: dict[int, torch.Tensor] = ...,
    ) -> None: ...
    def write_scales(self, pending: PendingWeights, scales: torch.Tensor, /) -> None: ...
    def scale_index(self, parameter: int, /) -> int: ...

class GradientScatter:
    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        unit: str,
        parameters: Sequence[Parameter],
        recipe: Recipe,
        /,
    ) -> None: ...
    def run(
        self, output: torch.Tensor, x: torch.Tensor, present: Sequence[int], divisor: float, /
    ) -> None: ...

def adamw_step(
    parameters: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor],
    moments: Sequence[torch.Tensor],
    scales: Sequence[torch.Tensor | None],
    squares: Sequence[torch.Tensor],
    max_squares: Sequence[torch.Tensor],
    steps: Sequence[torch.Tensor],
    /,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None: ...
def decode_moment(
    codes: torch.Tensor, scales: torch.Tensor, square: torch.Tensor, values: torch.Tensor, /
) -> None: ...
def encode_moment(
    values: torch.Tensor, square: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, /
) -> None: ...

class Backend(c10d.Backend):
    @property
    def _nccl(self) -> c10d.ProcessGroupNCCL | None: ...
    def _stats(self) -> Stats: ...

class Compression:
    def __init__(
        self,
        recipe: Recipe,
        collectives: Sequence[str],
        min_bytes: int,
        backends: Sequence[Backend] | None,
        /,
    ) -> None: ...
    def begin(self) -> None: ...
    def end(self) -> None: ...

def end_nccl_links(owner: c10d.Backend, aborts: bool, /) -> None: ...
def nccl_links_of(owner: c10d.Backend, /) -> list[c10d.Backend]: ...
def pause_compression(paused: bool, /) -> bool: ...
def is_compressed(backend: Backend, collective: str, /) -> bool: ...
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
