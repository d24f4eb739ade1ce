"""`fp8comm bench` on real ranks.

Except under torchrun, the ranks read a simulated clock, which each collective advances. So the
timings are known beforehand, and do not depend on this machine.
"""

import functools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fp8comm
from fp8comm import _bench
from fp8comm._bench import cases, plot, timing
from json_fields import fields
from lost_rank import PRELOADED
from pool import LOOPBACK, PATIENCE

SAMPLE = Path(__file__).parents[1] / "perf/format_1.json"
SMALL = ["--max-size=64K", "--parameters=32768", "--tokens=8"]
CASES = ["all_gather.block", "all_gather.e2m5", "all_gather.fp6"] + [
    f"{collective}.{recipe}"
    for collective in ("reduce_scatter", "all_reduce")
    for recipe in ("block", "fp4")
]


def simulate_time(rank):
    """On rank 1, a call takes 0.1 s for each 64 KiB in bf16, and half of that with a recipe.

    Rank 0's clock runs ten times slower, so by itself it would decide otherwise.
    """
    now, run = 0.0, cases.Case.run

    def advance(seconds):
        nonlocal now
        now += seconds * (0.1 if rank == 0 else 1)

    def run_slowly(case, x, group):
        size = max(x.nbytes, (result := run(case, x, group)).nbytes)
        advance(size / 65536 * (0.1 if case.recipe == "bf16" else 0.05))
        return result

    time.perf_counter = lambda: now
    cases.Case.run = run_slowly
    timing._linear = lambda x, weight: advance(0.03)


def rank_main(rank, ranks, folder, flags, environment, fault):
    os.environ.update(LOOPBACK | environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["WORLD_SIZE"] = str(ranks)
    os.chdir(folder)
    torch.set_num_threads(1)
    log = os.open(f"log-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    store = dist.FileStore("store", ranks)
    dist.init_process_group = functools.partial(
        dist.init_process_group, store=store, rank=rank, world_size=ranks
    )
    simulate_time(rank)
    more_flags = (fault and fault(rank)) or []
    sys.exit(_bench.main([*SMALL, "--device=cpu", "--output=out", *flags, *more_flags]))


@dataclass
class Run:
    statuses: list
    # Rank 0's output, with single spaces in place of all white space.
    text: str
    folder: Path

    def document(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def files(self):
        return sorted(path.name for path in self.folder.glob("*"))


@pytest.fixture
def bench(tmp_path):
    def run(*flags, ranks=2, started=None, fault=None, **environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        arguments = (ranks, tmp_path, flags, environment, fault)
        processes = [
            context.Process(target=rank_main, args=(rank, *arguments))
            for rank in range(started or ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE / len(processes))
            process.kill()
            process.join()
        text = (tmp_path / "log-0").read_text()
        print(text)
        statuses = [process.exitcode for process in processes]
        return Run(statuses, " ".join(text.split()), tmp_path / "out")

    return run


def test_under_torchrun(device, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "fp8comm", "bench"]
    with subprocess.Popen(
        [*command, *SMALL, "--device", device, "--plot"],
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=PATIENCE)
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            process.terminate()
    assert process.returncode == 0, output
    assert "All 17 checked results had the right bits." in output
    assert re.search(r"^Verdict: FP8 (pays|does not pay) here", output, re.MULTILINE)
    assert ("Wire-bound" in output) == (device == "cuda" and torch.cuda.device_count() < 2)

    (folder,) = tmp_path.glob("fp8comm-bench-*")
    for collective in ("all_gather", "reduce_scatter", "all_reduce"):
        assert (folder / f"{collective}.png").read_bytes().startswith(b"\x89PNG")
    promised = {name for name in fields(json.loads(SAMPLE.read_text())) if "in_place" not in name}
    for name in CASES:
        for ending, by_peer_memory in ((".json", None), (".peer.json", "all")):
            document = json.loads((folder / (name + ending)).read_text())
            assert promised - fields(document) == {".environment.versions.mpi"}
            assert document["results"][0]["by_peer_memory"] == by_peer_memory
            (curve,) = plot.read(folder / (name + ending))
            assert ("peer memory" in curve.label) == bool(by_peer_memory)


def test_on_a_slow_link_all_ranks_stop_in_time_and_report_the_slowest(bench):
    # The first size takes 4 s and the second 16 s. The third would take 62 s more.
    flags = ("--max-size=1G", "--parameters=1M", "--seconds=80", "--no-peer")
    run = bench(*flags, FP8COMM_TRANSPORT="peer")
    assert run.statuses == [0, 0]
    assert "256 KiB all_gather 400 2.00x 2.00x 2.00x - " in run.text
    assert "Sizes from 1 MiB are left out, for lack of time" in run.text
    assert "scaled up from those of 256 KiB" in run.text
    assert "FP8 pays here" in run.text
    assert run.files() == sorted(f"{name}.json" for name in CASES)

    document = run.document("all_reduce.fp4")
    assert (document["config"]["scaling"], document["config"]["format"]) == ("mx", "e2m1")
    assert document["pays_from"] == {"bfloat16": 65536}
    _, row = document["results"]
    assert (row["size"], row["count"], row["shape"]) == (262144, 131072, [32, 4096])
    speed = {"time_us": 200_000, "algbw": 0.00131072, "busbw": 0.00131072}
    assert row["out_of_place"]["fp8"] == pytest.approx(speed)
    assert row["out_of_place"]["speedup"] == pytest.approx(2)
    assert row["wire_share"] == pytest.approx(4.25 / 16, abs=0.002)


def test_on_several_nodes_it_says_why_there_is_no_peer_memory(bench, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("all_gather.block.peer.json", "notes.txt"):
        (tmp_path / "out" / name).write_text("from before")
    run = bench(ranks=3, FP8COMM_RANKS_PER_NODE="2")
    assert run.statuses == [0, 0, 0]
    assert "not measured: the ranks cannot use it, since they are on several nodes" in run.text
    assert "All 10 checked results had the right bits" in run.text
    assert "peer" not in run.text.partition("Speed-ups")[2]
    assert run.files() == sorted([*(f"{name}.json" for name in CASES), "notes.txt"])


def flip_a_bit(collective, rank):
    """In rank 1's results of that collective."""
    right = getattr(fp8comm, collective)

    def wrong(x, recipe, group):
        result = right(x, recipe, group=group)
        result.view(torch.int16)[-1, -1] ^= rank
        return result

    setattr(fp8comm, collective, wrong)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter", "all_reduce"])
def test_one_wrong_bit_on_one_rank_fails_the_run(bench, collective):
    run = bench("--no-peer", fault=functools.partial(flip_a_bit, collective))
    assert run.statuses == [1, 1]
    assert f"FAILED: {collective} in block: 1 wrong element(s) at 65,536 bytes" in run.text
    assert "Verdict: fp8comm gives wrong results here" in run.text
    assert "FP8COMM_ENABLE" not in run.text
    assert run.document(f"{collective}.block")["wrong"] == 1


def round_otherwise(rank):
    """Faults that values which need no rounding would not show."""
    gather, scatter = fp8comm.all_gather, fp8comm.reduce_scatter

    def gather_with_other_scales(x, recipe, group):
        other = fp8comm.Recipe(recipe.scaling, recipe.dtype, pow2=group is not dist.group.WORLD)
        return gather(x, other, group=group)

    fp8comm.all_gather = gather_with_other_scales
    fp8comm.reduce_scatter = lambda x, recipe, group: scatter(x, "fp4", group=group)


def test_a_wrong_rounding_fails_the_run(bench):
    run = bench(fault=round_otherwise)
    assert run.statuses == [1, 1]
    assert re.search(r"all_gather in e2m5 over peer memory: [\d,]+ element\(s\) differ", run.text)
    assert re.search(r"reduce_scatter in block: its error is 0\.08\d", run.text)
    assert "Verdict: fp8comm gives wrong results here" in run.text


def hang_at_the_second_size(rank):
    """The deadline's timer then fires at once."""
    gather = fp8comm.all_gather

    def hang(x, recipe, group):
        if len(x) == 16:
            (timer,) = (t for t in threading.enumerate() if isinstance(t, threading.Timer))
            threading.Timer(0, timer.function).start()
            threading.Event().wait()
        return gather(x, recipe, group=group)

    fp8comm.all_gather = hang


def test_a_call_that_hangs_is_named_and_what_was_measured_is_kept(bench):
    run = bench("--max-size=256K", "--no-peer", fault=hang_at_the_second_size)
    assert run.statuses == [1, 1]
    assert "rank 0 was still checking all_gather in block at 262,144 bytes" in run.text
    assert "Verdict: FP8 pays here" in run.text
    assert [row["size"] for row in run.document("all_gather.block")["results"]] == [65536]


def raise_in_the_all_reduce(rank):
    def fail(x, recipe, group):
        raise RuntimeError("the link is down")

    fp8comm.all_reduce = fail


def test_an_exception_comes_with_the_call_that_raised_it(bench):
    run = bench("--no-peer", fault=raise_in_the_all_reduce)
    assert 0 not in run.statuses
    assert "rank 0 failed while checking the rounding of all_reduce in block" in run.text
    assert "the link is down" in run.text
    assert "Verdict" not in run.text


def test_a_missing_rank_meets_the_limit(bench):
    run = bench("--seconds=1", started=1)
    assert run.statuses == [1]
    assert "FAILED: after 1 s, rank 0 was still connecting" in run.text
    assert "No verdict" in run.text


def count_tokens_otherwise(rank):
    return [f"--tokens={8 + rank}"]


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ([], {"fault": count_tokens_otherwise}, "--tokens is 8 on rank 0 and 9 on rank 1"),
        (["--max-size=1K"], {}, "2 ranks need 16384 bytes or more"),
        ([], {"FP8COMM_CHUNK_BYTES": "lots"}, "FP8COMM_CHUNK_BYTES is"),
        ([], {"ranks": 1}, "one rank sends nothing"),
        (["--output=log-0/out"], {"started": 1}, "cannot write to log-0/out"),
    ],
    ids=["unlike flags", "too small", "bad variable", "one rank", "bad output"],
)
def test_refusals(bench, flags, settings, words):
    run = bench(*flags, **settings)
    assert set(run.statuses) == {2}
    assert words in run.text
    assert "Traceback" not in run.text


def test_without_a_launcher_it_gives_the_command(monkeypatch, capsys):
    monkeypatch.delenv("RANK", raising=False)
    assert _bench.main([]) == 2
    assert "torchrun --standalone --nproc-per-node 2 -m fp8comm bench" in capsys.readouterr().err
