"""The emulated machines' arithmetic, and the stand-in for NCCL. `make bench` checks its timing."""

import ctypes
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import emulation
from costs import Communicator, Machine, collective_cost, exchange_cost
from machines import MACHINES, PUBLISHED
from published import GIB, MIB, Call

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FP8COMM_BUILD_DIR", ROOT / "build/cpp")).resolve()
LIBRARY = BUILD / "lib/libfp8comm_emulator.so"
needs_library = pytest.mark.skipif(not LIBRARY.exists(), reason="the build has no CUDA or no NCCL")


def cost_of(name, ranks, call, size, *channels):
    machine, comm = MACHINES[name], Communicator(ranks, *channels)
    if call is Call.ALL_TO_ALL:
        return exchange_cost(machine, comm, [size // ranks] * ranks)
    return collective_cost(machine, comm, call, size)


@pytest.mark.parametrize(("name", "ranks", "table"), PUBLISHED)
def test_a_call_with_nccls_defaults_takes_the_published_time(name, ranks, table):
    for call, points in table.items():
        taken = {size: cost_of(name, ranks, call, size).alone for size in points}
        assert taken == pytest.approx(points, rel=0.02), call


def test_sizes_between_and_beyond_the_published_ones():
    def gather(size):
        return cost_of("h100-8", 8, Call.ALL_GATHER, size).alone

    assert gather(160 * MIB) == pytest.approx((208 + 729) / 2)
    assert gather(2 * GIB) == pytest.approx(4 * 1402)
    assert gather(16) == pytest.approx(10.1, abs=0.01)


def test_eight_channels_do_not_fill_nvlink():
    few = cost_of("h100-8", 8, Call.ALL_TO_ALL, 512 * MIB, 8, 8)
    assert few.channels == 8
    assert few.alone > 1.8 * 1490
    assert few.on_node_link == pytest.approx(1490)


def test_three_parts_of_a_node_at_once_cost_what_the_whole_nodes_all_to_all_does():
    machine, message = MACHINES["ethernet-32"], 24 * MIB
    whole = exchange_cost(machine, Communicator(8), [0] + [message] * 7)
    four = Communicator(4, 8, 8, is_part_of_node=True)
    part = exchange_cost(machine, four, [0, message // 3, message, message])
    assert (part.channels, part.on_network, part.latency) == (8, 0, whole.latency)
    assert 3 * part.on_node_link == pytest.approx(whole.on_node_link)
    assert part.on_channels == pytest.approx(7 * message / 24 / 20_600)


def test_nccls_variable_wins_over_a_communicators_limit(monkeypatch):
    request = [Call.ALL_TO_ALL, 8, 8, 8, -1, -1, *[64 * MIB] * 7]
    monkeypatch.delenv("NCCL_MAX_CTAS", raising=False)
    assert emulation.answer(MACHINES["h100-8"], request, 0)[0] == 8
    monkeypatch.setenv("NCCL_MAX_CTAS", "32")
    assert emulation.answer(MACHINES["h100-8"], request, 0)[0] == 32


@pytest.mark.parametrize(("name", "rate"), [("h100-80", 41_200), ("h100-1024", 20_600)])
def test_across_nodes_a_neighbour_gets_few_channels_and_empty_messages_cost(name, rate):
    machine = MACHINES[name]
    ranks = machine.whole.ranks
    cost = exchange_cost(machine, Communicator(ranks), [0, GIB] + [0] * (ranks - 2))
    assert cost.alone - cost.latency == pytest.approx(GIB / rate)
    assert cost.on_network == 0
    assert cost.latency > 2.5 * ranks
    assert cost.host >= ranks


def test_a_ring_across_nodes_fills_both_links_and_each_level_only_its_own():
    def links(ranks, call):
        cost = cost_of("h100-80", ranks, call, GIB)
        return cost.on_node_link > 0, cost.on_network > 0

    assert links(80, Call.ALL_GATHER) == (True, True)
    assert links(8, Call.ALL_TO_ALL) == (True, False)
    assert links(10, Call.ALL_TO_ALL) == (False, True)


def test_the_gpus_of_a_node_share_its_ethernet():
    ring = cost_of("ethernet-32", 32, Call.ALL_GATHER, 1_200_000_000)
    assert ring.on_network == pytest.approx(100_000 * 31 / 32, rel=1e-3)
    sends = cost_of("ethernet-32", 4, Call.ALL_TO_ALL, 200_000_000)
    assert sends.alone == pytest.approx(100_000 + 3 * 40, rel=1e-4)


def test_more_nodes_add_a_hop_a_gpu_to_a_ring_but_little_to_a_tree():
    def added(call):
        many, few = (cost_of(f"h100-{ranks}", ranks, call, 32 * MIB) for ranks in (1024, 80))
        return many.alone - few.alone

    assert added(Call.ALL_GATHER) == pytest.approx(118 * 4 + 826 * 1.9, rel=0.01)
    assert 50 < added(Call.ALL_REDUCE) < 70


def test_a_group_of_no_known_shape_is_refused():
    with pytest.raises(ValueError, match=r"groups of \[8, 10, 80\] ranks, not of 16"):
        cost_of("h100-80", 16, Call.ALL_GATHER, MIB)
    with pytest.raises(ValueError, match="must all differ in size"):
        Machine("eight by eight", MACHINES["h100-8"].fabrics * 2)


class Nccl:
    """A communicator of 4 ranks on a machine that refuses every call, and so needs no GPU."""

    class UniqueId(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_char * 128),)

    def __init__(self):
        self.requests, self.comm = [], ctypes.c_void_p()
        self.library = ctypes.CDLL(str(LIBRARY))
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.note = emulation.CostFunction(lambda at, length, _: self.requests.append(at[:length]))
        self.library.fp8comm_emulate(self.note)
        assert self.library.ncclCommInitRank(ctypes.byref(self.comm), 4, self.UniqueId(), 0) == 0

    def error_of(self, status):
        assert status != 0
        return self.library.ncclGetLastError(None).decode()

    def exchange(self, sends, receives):
        """By peer, counts of bf16."""
        self.library.ncclGroupStart()
        for start, counts in ((self.library.ncclSend, sends), (self.library.ncclRecv, receives)):
            for peer, count in counts.items():
                assert start(None, ctypes.c_size_t(count), 9, peer, self.comm, None) == 0
        return self.error_of(self.library.ncclGroupEnd())


@needs_library
def test_a_group_of_sends_is_one_request_that_tells_empty_messages_from_none():
    nccl = Nccl()
    assert "no timing" in nccl.exchange({3: 50, 1: 0}, {1: 0, 3: 50})
    assert nccl.requests == [[Call.ALL_TO_ALL, 4, -1, -1, -1, -1, 0, -1, 100]]


@needs_library
def test_what_cannot_be_echoed_is_refused():
    nccl = Nccl()
    assert "shards must be even" in nccl.exchange({1: 8}, {1: 16})
    assert "shards must be even" in nccl.exchange({1: 8}, {2: 8})
    assert "no ncclCommSplit" in nccl.error_of(nccl.library.ncclCommSplit())
    assert nccl.requests == []


ON_THE_GPU = """
import torch, torch.distributed as dist, emulation, fp8comm, machines
torch.manual_seed(0)
with emulation.running(machines.MACHINES["ethernet-32"]):
    for length in (3, 1 << 16):
        shard = torch.randint(256, (length,), dtype=torch.uint8, device="cuda")
        whole = shard.new_zeros(32 * length)
        dist.all_gather_into_tensor(whole, shard)
        assert torch.equal(whole, shard.repeat(32))
    shard = torch.randn(64, 256, device="cuda")
    expected = fp8comm.quantize(shard).dequantize(torch.float32).repeat(32, 1)
    assert torch.equal(fp8comm.all_gather(shard), expected)
    ones = torch.ones(32 * 64, 256, device="cuda")
    assert torch.allclose(fp8comm.all_reduce(ones), torch.tensor(32.0, device="cuda"))
"""


@needs_library
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_pytorch_and_the_plugin_get_an_echo_on_cuda():
    path = os.pathsep.join([str(ROOT / "perf/emulator"), *sys.path])
    env = os.environ | {"LD_PRELOAD": str(LIBRARY), "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", ON_THE_GPU], env=env, check=True, timeout=120)


def row(work, size, ms):
    times = {"bf16_ms": 30, "ms": ms, "contender": "fp8comm"}
    return {"title": "A machine", "work": work, "size": size} | times


@pytest.fixture
def plot(tmp_path, monkeypatch):
    def run(**changes):
        rows = [
            row("all-gather", GIB, 20),
            row("all-gather", 64 * MIB, 60),
            row("FSDP step", 2048, 12),
        ]
        path = tmp_path / "machines.json"
        document = {"tiny": False, "failures": {}, "gpu": "H100", "rows": rows}
        path.write_text(json.dumps(document | changes))
        monkeypatch.setattr(sys, "argv", ["plot_machines", str(path)])
        runpy.run_module("plot_machines", run_name="__main__")
        return path.with_suffix(".svg").read_text(encoding="utf-8")

    return run


def test_the_plot_has_the_speed_ups_of_1_gib_and_of_steps_and_says_that_they_are_emulated(plot):
    picture = plot()
    assert all(text in picture for text in (">1.50", ">2.50", "Emulated", "A machine"))
    assert ">0.50" not in picture


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"tiny": True}, "only tried"), ({"failures": {"rtx-8": "no memory"}}, "failed for rtx-8")],
)
def test_the_plot_refuses_a_run_that_would_mislead(plot, change, complaint):
    with pytest.raises(SystemExit, match=complaint):
        plot(**change)
