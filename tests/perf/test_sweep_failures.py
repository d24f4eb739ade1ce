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
        (["--collective", "reduce,"], ["--collective is ''", "all_reduce"]),
        (["--collective", "gather", "--form", "both"], ["--form is 'both'", "gather takes bytes"]),
        (["--collective", "reduce", "-o", "max"], ["-o (--op) is 'max'", "--form bytes"]),
        (["--collective", "reduce", "-r", "2"], ["-r (--root) is 2", "from 0 to 1"]),
        (["--collective", "scatter", "--stochastic"], ["--stochastic", "quantizes nothing"]),
        (["--against-all-to-all"], ["--against-all-to-all", "all_gather is none"]),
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


@pytest.mark.parametrize(
    ("collectives", "flags", "fault"),
    [
        ("reduce_scatter,broadcast,all_to_all,all_to_all_uneven", [], "flip-sent"),
        ("gather,scatter,sendrecv", [], "flip-sent"),
        ("reduce_scatter,all_reduce,reduce", ["--form", "bytes"], "negate-sent"),
        ("all_reduce,reduce", [], "negate-sent"),
        ("reduce_scatter,all_reduce,broadcast,all_to_all", ["--stochastic"], "negate-sent"),
        ("all_gather,all_reduce", ["--stochastic"], "flip"),
    ],
)
def test_a_spoilt_message_fails_each_kind_of_check(perf, collectives, flags, fault):
    senders = "1" if fault == "flip" else "0 1"
    run = perf("--collective", collectives, *flags, fault=fault, faulty_ranks=senders)
    assert "element(s) were wrong" in run.complaint
    assert [0 < int(cells[8]) <= 64 for cells in run.table] == [True] * len(collectives.split(","))


@pytest.mark.parametrize(
    ("fault", "culprit"), [("wrong-op", "the baseline"), ("skip-all-to-all", "the bare all-to-all")]
)
def test_a_reduction_checks_its_baselines(perf, fault, culprit):
    flags = ["--collective", "reduce", "-d", "float", "--against-all-to-all"]
    assert f"{culprit} delivered" in perf(*flags, fault=fault, faulty_ranks="0 1").complaint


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
