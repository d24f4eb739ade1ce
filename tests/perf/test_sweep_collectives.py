"""fp8comm-perf on each collective, in host memory."""

import subprocess
import sys
from pathlib import Path

import pytest

ACCURACY = Path(__file__).resolve().parents[2] / "perf/sweep/accuracy.py"
REDUCTIONS = ["reduce_scatter", "all_reduce", "reduce"]
SCALED = [*REDUCTIONS, "broadcast", "all_to_all", "all_to_all_uneven"]
ALL = [*SCALED, "gather", "scatter", "sendrecv"]
RAGGED = ["--columns", "333", "-b", "1", "-e", "300K", "-f", "512", "-d", "all", "-r", "1"]
ONE_ROUNDING = 0.026


def sweep(perf, collectives, *flags, **options):
    run = perf("--collective", ",".join(collectives), *flags, **options).succeeded()
    reports = {name: run.report_of(name) for name in collectives}
    assert {name: report["wrong"] for name, report in reports.items()} == dict.fromkeys(reports, 0)
    return run, {name: report["results"][-1] for name, report in reports.items()}


@pytest.fixture(scope="module")
def four_ranks(perf):
    return sweep(perf, ALL, "-b", "1M", "-e", "1M", "-r", "3", "-o", "avg", ranks=4)


@pytest.mark.parametrize(
    ("collective", "count", "redop", "root", "bus_factor", "wire_share", "roundings"),
    [
        ("reduce_scatter", 1 << 17, "avg", -1, 3 / 4, 0.516, 3 / 4),
        ("all_reduce", 1 << 19, "avg", -1, 3 / 2, 0.516, 7 / 4),
        ("reduce", 1 << 19, "avg", 3, 1, None, None),
        ("broadcast", 1 << 19, "none", 3, 1, 0.516, 1),
        ("all_to_all", 1 << 17, "none", -1, 3 / 4, 0.516, 1),
        ("all_to_all_uneven", 1 << 17, "none", -1, 3 / 4, 0.516, 1),
        ("gather", 1 << 17, "none", 3, 3 / 4, 0.5, None),
        ("scatter", 1 << 17, "none", 3, 3 / 4, 0.5, None),
        ("sendrecv", 1 << 19, "none", -1, 1, 0.5, None),
    ],
)
def test_each_follows_nccl_tests(
    four_ranks, collective, count, redop, root, bus_factor, wire_share, roundings
):
    run, rows = four_ranks
    cells, row = run.table[ALL.index(collective)], rows[collective]
    assert cells[:5] == [str(1 << 20), str(count), "bfloat16", redop, str(root)]
    speed = row["out_of_place"]["fp8"]
    assert speed["busbw"] == pytest.approx(speed["algbw"] * bus_factor)
    assert (row["in_place"] is not None) == (collective in REDUCTIONS)
    assert row["internode_share"] is None
    if wire_share is not None:
        assert row["wire_share"] == pytest.approx(wire_share, rel=0.01)
    if roundings is not None:
        assert row["error"] == pytest.approx(ONE_ROUNDING * roundings**0.5, rel=0.05)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "tile", "mx"])
def test_every_scaling_is_right_on_ragged_shapes(perf, scaling):
    _, rows = sweep(perf, SCALED, *RAGGED, "--scaling", scaling, ranks=3)
    assert all(0.015 < row["error"] < 0.04 for row in rows.values())


@pytest.mark.parametrize(
    ("op", "fp8"), [("sum", "e4m3"), ("avg", "e5m2"), ("min", "e5m2"), ("max", "e4m3")]
)
def test_plain_fp8_is_right_on_ragged_shapes(perf, op, fp8):
    run, rows = sweep(perf, ALL, *RAGGED, "--form", "bytes", "-o", op, "--format", fp8, ranks=3)
    assert run.report_of("reduce")["config"]["redop"] == op
    assert [name for name, row in rows.items() if row["error"] is not None] == REDUCTIONS


def test_one_rank_runs_them_all(perf):
    _, rows = sweep(perf, ALL, ranks=1)
    assert {row["wire_bytes"] for row in rows.values()} == {0}
    assert rows["all_reduce"]["error"] == 0


def test_stochastic_rounding_doubles_the_variance(perf):
    _, rows = sweep(perf, ["all_gather", *SCALED], "--stochastic", "-e", "1M", "-f", "16", ranks=3)
    for name in ("all_gather", "broadcast", "all_to_all"):
        assert rows[name]["error"] == pytest.approx(ONE_ROUNDING * 2**0.5, rel=0.05)


def test_bytes_that_leave_a_node_are_set_against_the_baselines(perf):
    flags = ["--ranks-per-node", "2", "-b", "1M", "-e", "1M"]
    run, rows = sweep(perf, ["all_gather", *SCALED], *flags, ranks=4)
    assert run.report_of("reduce")["environment"]["nodes"] == 2
    # A node sends the other's half once, where a ring sends three quarters.
    assert rows["reduce_scatter"]["internode_share"] == pytest.approx(0.516 * 2 / 3, rel=0.01)
    assert float(run.table[1][20]) == pytest.approx(0.516 * 2 / 3, rel=0.01)
    for name in ("all_gather", "broadcast", "all_to_all", "all_to_all_uneven"):
        assert rows[name]["internode_share"] == pytest.approx(0.516, rel=0.01)


def test_the_all_to_all_baseline_is_timed_and_labelled(perf):
    run, rows = sweep(perf, REDUCTIONS, "--against-all-to-all", "--skip-in-place", ranks=3)
    assert run.stdout.count("WITHOUT a sum") == len(REDUCTIONS)
    for cells, row in zip(run.table, rows.values(), strict=True):
        result = row["out_of_place"]
        time = result["all_to_all"]["time_us"]
        assert result["speedup_over_all_to_all"] == pytest.approx(time / result["fp8"]["time_us"])
        assert float(cells[21]) == pytest.approx(time, abs=0.0051)
        assert row["in_place"] is None


def test_a_bare_sum_in_fp8_is_worse_than_the_scaled_one(perf):
    (row,) = perf("--collective", "all_reduce", "--baseline", "fp8").succeeded().report["results"]
    assert row["error"] < row["baseline_error"] == pytest.approx(0.039, rel=0.1)


def test_errors_and_bytes_meet_their_targets(program, tmp_path):
    command = [sys.executable, ACCURACY, program, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("reduce_scatter") == result.stdout.count("all_reduce") == 5
