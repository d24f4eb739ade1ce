"""Runs a function on four ranks of a machine with fake GPUs: see tests/support/fake_gpus.cpp.

PyTorch's NCCL backends are the real ones, and Gloo works. No kernel runs, and nothing of fp8comm's
own can run on these GPUs, since it brings its own copy of the CUDA runtime.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from pool import LOOPBACK

SIZE = 4
PATIENCE = 90
SOURCE = Path(__file__).parents[1] / "support/fake_gpus.cpp"


def gpu_of(rank):
    """Never the rank modulo the count of devices, and never device 0."""
    return torch.device("cuda", 7 - rank)


def nccl_calls():
    log = ctypes.CDLL(None).fake_gpus_nccl_log
    log.restype = ctypes.c_char_p
    return log().decode().splitlines()


def devices_with_context():
    bits = ctypes.CDLL(None).fake_gpus_used()
    return [device for device in range(8) if bits >> device & 1]


class Rank:
    def __init__(self, number, folder):
        self.number, self.gpu, self._folder = number, gpu_of(number), folder

    def init(self, backend, **options):
        # Given the count of ranks, it may delete its file while a slow one has yet to read it.
        store = dist.FileStore(str(self._folder / "store"))
        options = {"timeout": timedelta(seconds=PATIENCE / 3)} | options
        dist.init_process_group(backend, store=store, rank=self.number, world_size=SIZE, **options)

    def barrier(self, name):
        """It opens no socket."""
        store = dist.FileStore(str(self._folder / name))
        store.set(str(self.number), "")
        store.wait([str(number) for number in range(SIZE)])

    def tensor(self, count):
        return torch.empty(count, device=self.gpu)


def _live(function, arguments, number, folder):
    warnings.filterwarnings("ignore", r"(?s).*(compute|CUDA) capability")
    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        result = function(Rank(number, folder), *arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    (folder / f"result{number}").write_bytes(pickle.dumps(result))


def _serve():
    """Forks the ranks of each job, which saves each the seconds that its imports take."""
    context = multiprocessing.get_context("fork")
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    while requests.peek(1):
        function, arguments, folder = pickle.load(requests)
        ranks = [
            context.Process(target=_live, args=(function, arguments, number, folder))
            for number in range(SIZE)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        pickle.dump([rank.exitcode for rank in ranks], replies)


class Machine:
    def __init__(self, folder):
        library = folder / "libcuda.so.1"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, SOURCE, "-o", library], check=True)
        settings = {
            "LD_PRELOAD": str(library),
            "PYTHONPATH": os.pathsep.join(sys.path),
            # Or PyTorch would ask NVML, and count the machine's real GPUs.
            "CUDA_VISIBLE_DEVICES": "MIG-fake",
        }
        # Only the default allocator runs on the fake.
        inherited = {name: os.environ[name] for name in os.environ if "ALLOC_CONF" not in name}
        self._server = subprocess.Popen(
            [sys.executable, "-c", "import fake_gpus; fake_gpus._serve()"],
            env=inherited | LOOPBACK | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._folder, self._jobs = folder, 0

    def run(self, function, *arguments):
        """What `function(rank, *arguments)` returns on each rank."""
        self._jobs += 1
        folder = self._folder / f"job{self._jobs}"
        folder.mkdir()
        pickle.dump((function, arguments, folder), self._server.stdin)
        self._server.stdin.flush()
        exit_codes = pickle.load(self._server.stdout)
        assert exit_codes == [0] * SIZE, "a rank failed or hung; see the captured stderr"
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(SIZE)]

    def close(self):
        self._server.communicate(timeout=2 * PATIENCE)
