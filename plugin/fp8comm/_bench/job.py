"""The ranks: their devices and groups, and the few figures that they exchange."""

import json
import os
import platform
import re
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fp8comm import _built, _groups
from fp8comm._bench.deadline import Deadline
from fp8comm._bench.options import Options, RefusalError
from fp8comm._bench.results import Environment

_RECORD_BYTES = 1024
# Seconds by which a group's timeout exceeds the deadline, whose message says more.
_TIMEOUT_MARGIN = 60


def _take_device(wanted: str | None) -> torch.device:
    if wanted == "cpu" or (wanted is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RefusalError("--device is cuda, but PyTorch sees no GPU")
    if not _built.CUDA_VERSION:
        raise RefusalError(
            "fp8comm was built without CUDA. `python -m fp8comm` says how to mend that, and "
            "--device cpu measures the CPU"
        )
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _find(path: str, pattern: str) -> str | None:
    """What the pattern's group matches in a file, if there is such a file."""
    found = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return found[1] if found else None


def _versions(on_gpu: bool) -> dict[str, str]:
    versions = {
        "fp8comm": _built.VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    if on_gpu:
        versions["cuda"] = str(_built.CUDA_VERSION)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        versions["driver"] = _find("/proc/driver/nvidia/version", r" (\d+\.[\d.]+) ") or "unknown"
    return versions


class Job:
    """Making one is collective, as is every method.

    The default group is Gloo's, and carries what the ranks say to each other about the run. So
    that stays off the link and the device that are measured.
    """

    def __init__(self, options: Options, deadline: Deadline) -> None:
        self.deadline = deadline
        self.device = _take_device(options.device)
        self.on_gpu = self.device.type == "cuda"
        self._timeout = timedelta(seconds=options.seconds + _TIMEOUT_MARGIN)
        prefixes = ("FP8COMM_", "NCCL_", "TORCH_NCCL_") if self.on_gpu else ("FP8COMM_", "GLOO_")
        variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith(prefixes)}

        deadline.activity = "connecting over Gloo, whose interface GLOO_SOCKET_IFNAME chooses"
        dist.init_process_group("gloo", timeout=self._timeout)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.host_group = _groups.resolve("bench", None)
        self._choose_transport(self.host_group, "default")

        records = self._gather(self._describe(options))
        for rank, record in enumerate(records):
            for flag, value in record["flags"].items():
                if value != (first := records[0]["flags"][flag]):
                    raise RefusalError(
                        f"{flag} is {first} on rank 0 and {value} on rank {rank}; "
                        "give every rank the same"
                    )
        ranks_on = Counter(record["memory"] for record in records)
        self._ranks_on_device = ranks_on[records[self.rank]["memory"]]
        self.environment = Environment(
            transport="nccl" if self.on_gpu else "gloo",
            ranks=[{"host": record["host"], "device": record["device"]} for record in records],
            wire_bound=self.on_gpu and len(ranks_on) < self.size,
            versions=_versions(self.on_gpu),
            variables=variables,
        )
        if self.environment.wire_bound:
            self._pose_as_separate_hosts()

    def _describe(self, options: Options) -> dict[str, Any]:
        host = platform.node()
        if self.on_gpu:
            # A count of GPUs would mislead where a scheduler shows each rank only its own.
            properties = torch.cuda.get_device_properties(self.device)
            name, memory = properties.name, f"{host} {properties.uuid}"
        else:
            name, memory = _find("/proc/cpuinfo", r"model name\s*: (.*)") or "CPU", host
        flags = {
            "--device": self.device.type,
            "--no-peer": not options.peer,
            "--max-size": options.max_size,
            "--parameters": options.parameters,
            "--tokens": options.tokens,
        }
        return {"host": host, "device": name, "memory": memory, "flags": flags}

    def _gather(self, record: dict[str, Any]) -> list[dict[str, Any]]:
        # all_gather_object needs NumPy, which fp8comm does not.
        text = json.dumps(record).encode().ljust(_RECORD_BYTES)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(texts, own)
        return [json.loads(bytes(text.tolist())) for text in texts]

    def _pose_as_separate_hosts(self) -> None:
        """NCCL refuses two ranks of one host on a GPU. As hosts of their own, they use loopback."""
        if self.environment.nodes > 1:
            raise RefusalError("ranks can share a GPU only on one node; start one rank a GPU")
        os.environ.update(
            NCCL_HOSTID=f"fp8comm-rank-{self.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )

    @staticmethod
    def _choose_transport(group: dist.ProcessGroup, transport: str) -> None:
        # A communicator reads the variables when it is made.
        os.environ["FP8COMM_TRANSPORT"] = transport
        try:
            _groups.communicator(group)
        except (ValueError, NotImplementedError) as error:
            raise RefusalError(str(error)) from None

    def new_group(self, transport: str) -> dist.ProcessGroup:
        """Of all ranks, on the stock backend of the device, with that FP8COMM_TRANSPORT."""
        group = dist.new_group(
            backend=self.environment.transport,
            timeout=self._timeout,
            device_id=self.device if self.on_gpu else None,
        )
        assert isinstance(group, dist.ProcessGroup)
        self._choose_transport(group, transport)
        return group

    def most(self, value: float) -> float:
        figure = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(figure, dist.ReduceOp.MAX)
        return figure.item()

    def least(self, value: float) -> float:
        return -self.most(-value)

    def totals(self, *counts: int) -> list[int]:
        figures = torch.tensor(counts, dtype=torch.int64)
        dist.all_reduce(figures)
        return figures.tolist()

    def barrier(self) -> None:
        self.most(0)

    def has_time_for(self, seconds: float) -> bool:
        """The same answer on every rank, whatever their clocks and estimates."""
        return self.least(self.deadline.time_left() - seconds) > 0

    def free_bytes(self) -> float:
        """The least that any rank has to itself."""
        if self.on_gpu:
            torch.cuda.empty_cache()
            self.barrier()
            free = torch.cuda.mem_get_info(self.device)[0]
        else:
            free = 1024 * int(_find("/proc/meminfo", r"MemAvailable:\s*(\d+)") or 0)
        return self.least(free / self._ranks_on_device)

    def seconds_a_call(self, call: Callable[[], object], calls: int) -> float:
        """From a common start until the slowest rank's device has finished."""
        finish = torch.get_device_module(self.device).synchronize
        finish()
        self.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        finish()
        return self.most(time.perf_counter() - start) / calls
