"""What was built, and whether it fits this PyTorch and these GPUs."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from _fp8comm_entry import VARIABLE, requested
from fp8comm import _built
from fp8comm._doctor.report import Report
from fp8comm._extension import rebuild

Capability = tuple[int, int]

_OLDEST_GPU = (8, 0)
_ENTRY_POINT_GROUPS = ("torch.backends", "torch.distributed.backends")


def versions(report: Report) -> None:
    report.section("Versions")
    report.fact("fp8comm", f"{_built.VERSION}, in {Path(_built.__file__).parent}")
    kernels = f"CUDA {_built.CUDA_VERSION}, for architectures {_built.CUDA_ARCHITECTURES}"
    report.fact("GPU kernels", kernels if _built.CUDA_VERSION else "none: built without CUDA")
    cuda = f"with CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    report.fact("PyTorch", f"{torch.__version__}, {cuda}")
    report.fact("Python", platform.python_version())


def serves(architecture: str, gpu: Capability) -> bool:
    """Whether code built for one of CMake's CUDA architectures runs on that GPU."""
    parts = re.fullmatch(r"(\d+)(\d)([af]?)(-real|-virtual)?", architecture)
    if parts is None:
        return True  # "native" or "all": the self-test will tell.
    built = (int(parts[1]), int(parts[2]))
    if parts[3] == "a":
        return built == gpu
    # Only plain PTX can be compiled for a later generation.
    crosses_generations = parts[3] == "" and parts[4] != "-real"
    return built <= gpu and (crosses_generations or built[0] == gpu[0])


def _check_gpu(report: Report, index: int, capabilities: list[Capability]) -> bool:
    gpu = capabilities[index]
    name = f"cuda:{index}"
    text = f"{torch.cuda.get_device_name(index)}, sm_{gpu[0]}{gpu[1]}"
    if gpu < _OLDEST_GPU:
        mend = "hide it with CUDA_VISIBLE_DEVICES"
        report.failure(name, f"{text}, but fp8comm needs sm_80 or newer", mend)
    elif not _built.CUDA_VERSION:
        mend = f"install the CUDA toolkit, put its nvcc on the PATH, and {rebuild()}"
        report.failure(name, f"{text}, but fp8comm was built without CUDA", mend)
    elif not any(serves(built, gpu) for built in _built.CUDA_ARCHITECTURES.split(";")):
        wanted = ";".join(f"{a}{b}" for a, b in sorted(set(capabilities)) if (a, b) >= _OLDEST_GPU)
        text += f", but fp8comm was built for architectures {_built.CUDA_ARCHITECTURES}"
        report.failure(name, text, rebuild(f"CUDAARCHS='{wanted}'"))
    else:
        report.fact(name, text)
        return True
    return False


def _has_hidden_gpu() -> bool:
    return "CUDA_VISIBLE_DEVICES" not in os.environ and any(Path("/dev").glob("nvidia[0-9]*"))


def devices(report: Report) -> list[str]:
    """Returns those that a self-test can run on."""
    report.section("Devices")
    report.fact("cpu", platform.machine())
    if not torch.cuda.is_available():
        if _has_hidden_gpu():
            mend = "install a CUDA build of PyTorch that suits the driver (see nvidia-smi), then "
            report.warning("cuda", "there is a GPU, but PyTorch cannot use it", mend + rebuild())
        else:
            report.fact("cuda", "PyTorch sees no GPU")
        return ["cpu"]
    indices = range(torch.cuda.device_count())
    capabilities = [torch.cuda.get_device_capability(index) for index in indices]
    usable = [_check_gpu(report, index, capabilities) for index in indices]
    # The self-test takes the first two.
    return ["cpu", "cuda"] if all(usable[:2]) else ["cpu"]


def _is_declared(group: str) -> bool:
    entries = metadata.entry_points(group=group, name="fp8")
    return any(entry.value == "_fp8comm_entry:register" for entry in entries)


def transports(report: Report) -> None:
    report.section("Transports")
    report.fact("Gloo", "PyTorch's, for the CPU")
    if dist.is_nccl_available():
        version = ".".join(map(str, torch.cuda.nccl.version()))
        report.fact("NCCL", f"PyTorch's {version}, for GPUs")
    else:
        report.fact("NCCL", "not in this PyTorch")
    asked = os.environ.get("FP8COMM_TRANSPORT") == "peer"
    report.fact("peer memory", "on" if asked else "off; FP8COMM_TRANSPORT=peer switches it on")

    name, unknown = 'backend "fp8"', "PyTorch knows it only after `import fp8comm`"
    if missing := [group for group in _ENTRY_POINT_GROUPS if not _is_declared(group)]:
        text = f"it has no entry point in {' or '.join(missing)}, so {unknown}"
        report.failure(name, text, f"do not copy the package's folder; {rebuild()}")
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        text = f"TORCH_DEVICE_BACKEND_AUTOLOAD turns entry points off, so {unknown}"
        if requested() is not None:
            text += f"\n{VARIABLE} does nothing either, unless the program imports fp8comm"
        report.warning(name, text, "unset that variable, or import fp8comm first")
    else:
        report.fact(name, "found through its entry point")
