"""Makes this process rank 0 of an emulated machine, on PyTorch's own backend "nccl".

Python must be started with lib/libfp8comm_emulator.so of the C++ build in LD_PRELOAD.
"""

import ctypes
import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import costs
from fp8comm import _topology
from fp8comm._compat import links
from fp8comm._compat.process_groups import HashStore
from machines import MACHINES
from published import KIB, Call

_NUMBERS = ctypes.POINTER(ctypes.c_int64)
# See CostFunction in nccl_api.cpp.
CostFunction = ctypes.CFUNCTYPE(None, _NUMBERS, ctypes.c_int64, _NUMBERS)


def is_preloaded() -> bool:
    return hasattr(ctypes.CDLL(None), "fp8comm_emulate")


class Links:
    """Notes which of fp8comm's links lie within a node, since NCCL is told only of their sizes."""

    def __init__(self, ranks_a_node: int) -> None:
        self._ranks_a_node, self._make = ranks_a_node, links.make_link
        # By a communicator's ranks, and its least and most channels.
        self.parts_of_node: dict[tuple[int, ...], bool] = {}

    def make(self, store: Any, rank: int, members: list[int], *others: Any) -> Any:  # noqa: ANN401
        link: Any = self._make(store, rank, members, *others)
        key = (len(members), link.options.config.min_ctas, link.options.config.max_ctas)
        is_part = max(len(members), *members) < self._ranks_a_node
        if self.parts_of_node.setdefault(key, is_part) != is_part:
            raise ValueError(f"two links of {len(members)} ranks cannot be told apart")
        return link


def answer(
    machine: costs.Machine, request: Sequence[int], launch_us: float, is_part_of_node: bool = False
) -> list[int]:
    """The fields of wire.hpp's Cost, for a request of nccl_api.cpp."""
    call, (ranks, least, most, a_net_peer), sizes = Call(request[0]), request[1:5], request[5:]
    # In NCCL the variable wins over a communicator's own setting.
    most = int(os.environ.get("NCCL_MAX_CTAS", most))
    comm = costs.Communicator(ranks, least, most, a_net_peer, is_part_of_node)
    if call is Call.ALL_TO_ALL:
        cost = costs.exchange_cost(machine, comm, sizes)
    else:
        cost = costs.collective_cost(machine, comm, call, sizes[0])
    latency = max(0.0, cost.latency - launch_us)
    times = (cost.host, latency, cost.on_channels, cost.on_node_link, cost.on_network)
    return [cost.channels, *(round(1e3 * time) for time in times)]


@contextmanager
def _default_group(machine: costs.Machine, ranks: int, launch_us: float) -> Iterator[None]:
    near = machine.fabric_of(ranks).ranks_a_node
    made = Links(near)
    # An echo would say that all ranks share one GPU, where "auto" compresses everything.
    gpus = [_topology.Gpu(rank // near, rank, machine.capability) for rank in range(ranks)]

    def fill(request: Any, length: int, cost: Any) -> None:  # noqa: ANN401
        is_part = made.parts_of_node.get(tuple(request[1:4]), False)
        # ctypes prints an exception, and the call is then refused.
        for field, value in enumerate(answer(machine, request[:length], launch_us, is_part)):
            cost[field] = value

    if not is_preloaded():
        raise RuntimeError("libfp8comm_emulator.so is not in LD_PRELOAD; see docs/predictions.md")
    settings = {
        "FP8COMM_RANKS_PER_NODE": str(near),
        # With several roots, PyTorch would wait for the others.
        "TORCH_NCCL_RANKS_PER_ROOT": str(ranks),
    }
    device = torch.device("cuda", torch.cuda.current_device())
    library, function = ctypes.CDLL(None), CostFunction(fill)
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(links, "make_link", made.make),
        mock.patch.object(_topology, "_gpus_of", return_value=gpus),
    ):
        store = HashStore()
        dist.init_process_group("nccl", store=store, rank=0, world_size=ranks, device_id=device)
        library.fp8comm_emulate(function)
        try:
            yield
        finally:
            library.fp8comm_emulate(None)
            torch.cuda.synchronize()
            dist.destroy_process_group()
            gc.collect()


def queued_us(call: Callable[[], object], count: int) -> float:
    """The GPU's time for each of `count` calls, which the host queues while the GPU is held."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10_000_000)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end)) / count


@functools.cache
def launch_us() -> float:
    """What this GPU adds to a transfer by launching it. A published time already includes that."""
    machine, size = MACHINES["h100-8"], 8 * KIB
    comm = costs.Communicator(machine.whole.ranks)
    with _default_group(machine, comm.ranks, 0):
        whole = torch.zeros(size, dtype=torch.uint8, device="cuda")
        gather = functools.partial(dist.all_gather_into_tensor, whole, whole[: size // comm.ranks])
        taken = min(queued_us(gather, 20) for _ in range(3))
    return taken - costs.collective_cost(machine, comm, Call.ALL_GATHER, size).alone


@contextmanager
def running(machine: costs.Machine, ranks: int | None = None) -> Iterator[None]:
    """Within it, the default group has all of the machine's GPUs, or is its fabric of `ranks`."""
    with _default_group(machine, ranks or machine.whole.ranks, launch_us()):
        yield
