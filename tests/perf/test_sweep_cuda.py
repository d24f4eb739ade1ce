"""fp8comm-perf in device memory, with all ranks on one GPU."""

import os

import pytest

ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@pytest.fixture(scope="module", autouse=True)
def chosen(perf):
    run = perf("--transport", "auto", "-b", "8", "-e", "4M", "-f", "16", env=ONE_GPU).succeeded()
    if run.report["environment"]["transport"] != "nccl":
        pytest.skip(next(line for line in run.stdout.splitlines() if "Transport" in line))
    return run


def test_nccl_on_a_shared_gpu_is_right_and_labelled(chosen):
    report = chosen.report
    assert report["wrong"] == 0
    assert report["results"][-1]["wire_share"] <= 0.52
    assert report["environment"]["wire_bound"] is True
    assert "NCCL_HOSTID" in report["environment"]["variables"]
    assert {"cuda", "nccl"} <= report["environment"]["versions"].keys()
    assert "nothing about NVLink" in chosen.stdout


@pytest.mark.parametrize(
    ("transport", "form", "scaling", "ranks"),
    [
        ("nccl", "quantize", "tile", 3),
        ("mpi-cuda", "both", "tensor", 2),
        ("mpi-cuda", "dequantize", "mx", 2),
    ],
)
def test_the_gpu_gives_the_bits_of_the_host(perf, transport, form, scaling, ranks):
    flags = ["--transport", transport, "--form", form, "--scaling", scaling, "--columns", "333"]
    flags += ["-e", "1M", "-f", "16", "-d", "all"]
    report = perf(*flags, ranks=ranks, env=ONE_GPU).succeeded().report
    assert report["wrong"] == 0
    assert report["environment"]["wire_bound"] == (transport == "nccl")
    assert all(0.02 < row["error"] < 0.04 for row in report["results"])


@pytest.mark.parametrize(("transport", "ranks"), [("nccl", 3), ("mpi-cuda", 2)])
def test_every_other_collective_is_right_on_the_gpu(perf, transport, ranks):
    names = ["reduce_scatter", "all_reduce", "reduce", "broadcast", "all_to_all"]
    names += ["all_to_all_uneven", "gather", "scatter", "sendrecv"]
    flags = ["--transport", transport, "--collective", ",".join(names), "--columns", "333"]
    flags += ["-o", "avg", "-r", "1", "-n", "1", "-w", "0"]
    run = perf(*flags, ranks=ranks, env=ONE_GPU).succeeded()
    assert [run.report_of(name)["wrong"] for name in names] == [0] * len(names)


def test_a_size_beyond_the_gpu_is_named(perf):
    complaint = perf("--transport", "nccl", "-e", "4T", ranks=1, env=ONE_GPU).complaint
    assert "-e (--maxbytes) is 4 TiB" in complaint
    assert "GPU memory" in complaint


def test_peer_memory_on_a_shared_gpu_has_no_speedup(perf):
    flags = ["--transport", "nccl", "--peer", "--collective", "all_reduce", "--against-all-to-all"]
    run = perf(*flags, env=ONE_GPU).succeeded()
    (row,) = run.report["results"]
    assert (run.report["wrong"], row["by_peer_memory"]) == (0, "all")
    for result in (row["out_of_place"], row["in_place"]):
        assert (result["speedup"], result["speedup_over_all_to_all"]) == (None, None)
    assert run.report["pays_from"] == {"bfloat16": None}
    assert [run.table[0][column] for column in (14, 16, 22)] == ["N/A"] * 3
    assert "sockets" in run.report["environment"]["incomparable"]
    assert "# No speed-up is given: ranks share a GPU" in run.stdout
    assert "pays" not in run.stdout
