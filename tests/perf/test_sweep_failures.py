"""fp8comm-perf fails with one message that names the cause, and leaves no rank waiting."""

import pytest


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-b", "8X"], ["-b (--minbytes)", "'8X'", "8MiB"]),
        (["-b", "2M", "-e", "1M"], ["-b (--minbytes) is 2097152", "-e (--maxbytes)"]),
        (["-i", "0"], ["-i (--stepbytes) is 0"]),
        (["-i", "1K", "-f", "2"], ["-i (--stepbytes)", "-f (--stepfactor)"]),
        (["-f", "1.5"], ["-f (--stepfactor)", "'1.5'", "whole number"]),
        (["-n", "0"], ["-n (--iters)", "'0'", "from 1"]),
        (["-g", "8"], ["-g (--ngpus)", "'8'", "takes 1"]),
        (["-o", "xor"], ["-o (--op)", "'xor'", "sum"]),
        (["-d", "int8"], ["-d (--datatype)", "'int8'", "bfloat16"]),
        (["--scaling", "blok"], ["--scaling", "'blok'", "block"]),
        (["--collective", "gossip"], ["--collective", "'gossip'", "all_gather"]),
        (["--frobnicate"], ["--frobnicate", "--help"]),
        (["-J", "/nonexistent/out.json"], ["-J (--output_file)", "/nonexistent/out.json"]),
        (["-e", "900T"], ["-e (--maxbytes) is 900 TiB", "host memory"]),
        (["-b", "900T", "-e", "900T", "--overcommit"], ["at size 900 TiB", "no memory"]),
        (["--transport", "nccl"], ["--transport is 'nccl'", "'mpi'"]),
        (["--transport", "mpi-cuda"], ["--transport is 'mpi-cuda'", "'mpi'"]),
    ],
    ids=lambda words: words[0],
)
def test_a_bad_flag_is_named(perf, flags, words):
    run = perf(*flags, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [word for word in words if word not in run.complaint] == []
    assert run.table == []


def test_help_is_printed_once(perf):
    assert perf("--help").succeeded().stdout.count("--minbytes") == 1


@pytest.mark.parametrize(
    ("form", "wrong"), [("both", 2), ("quantize", 1), ("dequantize", 1), ("bytes", 2)]
)
def test_one_flipped_bit_on_one_rank_fails_the_check(perf, form, wrong):
    run = perf("--form", form, fault="flip")
    assert f"{wrong} element(s) were wrong" in run.complaint
    assert run.table[0][8] == "1"
    assert f"# Out of bounds values : {wrong} FAILED" in run.stdout
    assert run.report["wrong"] == wrong


def test_a_baseline_that_moves_nothing_leaves_the_poison(perf):
    run = perf(fault="skip-baseline", faulty_ranks="0 1")
    assert "the baseline delivered 65536 wrong" in run.complaint


def test_an_error_on_some_ranks_ends_all(perf):
    complaint = perf(ranks=4, fault="error", faulty_ranks="1 2").complaint
    assert "rank 1: at size 64 KiB: all_gather" in complaint


def test_a_rank_stuck_in_the_library_times_out(perf):
    assert "all_gather" in perf("-T", "2", ranks=3, fault="stall").complaint


def test_a_rank_stuck_in_the_baseline_times_out(perf):
    assert "more than 1 s" in perf("-T", "1", ranks=3, fault="stall-baseline").complaint
