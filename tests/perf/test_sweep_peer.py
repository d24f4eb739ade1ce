"""fp8comm-perf over peer memory, on the host. test_sweep_cuda.py has the ranks that share a GPU."""

import pytest

PEER = {"FP8COMM_TRANSPORT": "peer"}
COVERED = ["all_gather", "reduce_scatter", "all_reduce", "reduce", "broadcast"]


def uses(report):
    return [row["by_peer_memory"] for row in report["results"]]


@pytest.mark.parametrize(
    ("flags", "env"),
    [([], PEER), (["--peer"], {"FP8COMM_TRANSPORT": "default"})],
    ids=["env", "flag"],
)
def test_covered_collectives_are_right_and_labelled(perf, flags, env):
    run = perf("--collective", ",".join(COVERED), *flags, ranks=3, env=env).succeeded()
    assert run.stdout.count("# FP8 goes by peer memory") == len(COVERED)
    assert "NOT" not in run.stdout
    assert [cells[-1] for cells in run.table] == ["all"] * len(COVERED)
    for report in map(run.report_of, COVERED):
        assert (report["wrong"], uses(report)) == (0, ["all"])
        environment = report["environment"]
        assert (environment["transport"], environment["peer_memory"]) == ("mpi", True)
        assert environment["incomparable"] == ""
        assert report["results"][0]["out_of_place"]["speedup"] > 0


def test_without_being_asked_nothing_goes_by_it(perf):
    run = perf(env={"FP8COMM_TRANSPORT": "default"}).succeeded()
    assert run.report["environment"]["peer_memory"] is False
    assert (uses(run.report), run.table[0][-1]) == ([None], "N/A")
    assert "peer memory" not in run.stdout


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [(["--collective", "all_to_all"], 2), (["--form", "bytes"], 2), ([], 1)],
    ids=["all-to-all", "plain", "one rank"],
)
def test_a_row_that_did_not_go_by_it_says_so(perf, flags, ranks):
    run = perf(*flags, ranks=ranks, env=PEER).succeeded()
    assert (uses(run.report), run.table[0][-1]) == (["none"], "none")
    assert "# 1 of 1 row(s) did NOT go wholly by peer memory" in run.stdout


def test_the_baseline_stays_on_mpi(perf):
    run = perf("--peer", fault="skip-baseline", faulty_ranks="0 1")
    assert "the baseline delivered 65536 wrong" in run.complaint


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--peer", "--ranks-per-node", "1"], {}, ["--peer is given", "on several nodes"]),
        (["--ranks-per-node", "1"], PEER, ["FP8COMM_TRANSPORT is 'peer'", "on several nodes"]),
        ([], {"FP8COMM_TRANSPORT": "pear"}, ["FP8COMM_TRANSPORT is 'pear'", "default", "peer"]),
    ],
    ids=["flag", "env", "misspelt"],
)
def test_an_obstacle_ends_the_run(perf, flags, env, words):
    run = perf(*flags, env=env)
    assert [word for word in words if word not in run.complaint] == []
    assert run.table == []


def test_ranks_that_differ_are_refused(perf, program):
    # After the colon, mpirun starts a second rank with flags of its own.
    run = perf("--peer", ":", "-np", "1", program, "--transport", "mpi", ranks=1)
    assert "1 of 2 ranks ask for peer memory" in run.complaint
