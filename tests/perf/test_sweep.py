"""What fp8comm-perf measures and reports, in host memory."""

import pytest

KIB = 1024
PLACEMENT_COLUMNS = ["time", "algbw", "busbw", "#wrong"]
NCCL_TESTS_COLUMNS = ["size", "count", "type", "redop", "root", *PLACEMENT_COLUMNS * 2]


@pytest.fixture(scope="module")
def sweep(perf):
    return perf("-b", "16K", "-e", "1M", "-f", "4", "-g", "1", "-o", "avg", ranks=4).succeeded()


def sizes(run):
    return [row["size"] for row in run.succeeded().report["results"]]


def test_table_starts_with_the_columns_of_nccl_tests(sweep):
    (heading,) = [line.split()[1:] for line in sweep.stdout.splitlines() if "redop" in line]
    assert heading[:13] == NCCL_TESTS_COLUMNS
    assert [cells[:5] for cells in sweep.table] == [
        [str(size * KIB), str(size * KIB // 2 // 4), "bfloat16", "none", "-1"]
        for size in (16, 64, 256, 1024)
    ]
    assert "# Out of bounds values : 0 OK" in sweep.stdout


def test_table_and_json_agree(sweep):
    for cells, row in zip(sweep.table, sweep.report["results"], strict=True):
        both = [row["out_of_place"], row["in_place"]]
        expected = [value for one in both for value in (*one["fp8"].values(), one["wrong"])]
        expected += [
            value for one in both for value in (one["baseline"]["time_us"], one["speedup"])
        ]
        assert [float(cell) for cell in cells[5:17]] == pytest.approx(expected, abs=0.0051)
        shares = [row["wire_share"], row["error"]]
        assert [float(cell) for cell in cells[17:19]] == pytest.approx(shares, abs=0.000051)


def test_bandwidths_count_unquantized_bytes(sweep):
    for row in sweep.report["results"]:
        for result in (row["out_of_place"], row["in_place"]):
            fp8, baseline = result["fp8"], result["baseline"]
            assert result["speedup"] == pytest.approx(baseline["time_us"] / fp8["time_us"])
            for side in (fp8, baseline):
                assert side["algbw"] == pytest.approx(row["size"] / side["time_us"] / 1e3)
                assert side["busbw"] == pytest.approx(side["algbw"] * 3 / 4)


def test_block_sends_about_half_and_costs_one_rounding(sweep):
    largest = sweep.report["results"][-1]
    assert (1 + 4 / 128) / 2 <= largest["wire_share"] <= 0.52
    assert largest["wire_bytes"] == pytest.approx(largest["wire_share"] * largest["size"])
    assert largest["error"] == pytest.approx(0.026, rel=0.1)


@pytest.mark.parametrize(
    ("wins", "pays_from"),
    [([], None), ([4], None), ([2, 8, 16], 8 * KIB)],
    ids=["never", "not at the largest", "from a size"],
)
def test_last_line_says_from_where_fp8_pays(perf, wins, pays_from):
    env = {"SLOWER_BASELINE_PARTS": " ".join(str(size * KIB // 2) for size in wins)}
    flags = ["-b", "2K", "-e", "16K", "-f", "2", "-n", "3", "-w", "0", "-c", "0"]
    run = perf(*flags, "--form", "quantize", fault="slow", env=env).succeeded()
    numbers = [int(word) for word in run.stdout.splitlines()[-1].split() if word.isdigit()]
    assert numbers == ([pays_from] if pays_from else [])
    assert run.report["pays_from"] == {"bfloat16": pays_from}


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "tile", "mx"])
@pytest.mark.parametrize("form", ["both", "quantize", "dequantize", "bytes"])
def test_every_form_and_scaling_is_right_on_ragged_shapes(perf, form, scaling):
    flags = ["--form", form, "--scaling", scaling, "--columns", "333", "-d", "all"]
    report = perf(*flags, "-b", "1", "-e", "300K", "-f", "512", ranks=3).succeeded().report
    assert (report["config"]["form"], report["config"]["scaling"]) == (form, scaling)
    assert {row["type"] for row in report["results"]} == {"bfloat16", "half", "float"}
    assert report["wrong"] == 0
    for row in report["results"]:
        assert (row["in_place"] is None) == (form in ("quantize", "dequantize"))
        assert row["error"] is None if form == "bytes" else row["error"] < 0.07


def test_e5m2_doubles_the_error(perf):
    (row,) = perf("--format", "e5m2", "--pow2").succeeded().report["results"]
    assert row["error"] == pytest.approx(0.053, rel=0.1)


def test_e2m5_has_a_quarter_of_the_error(perf):
    (row,) = perf("--format", "e2m5").succeeded().report["results"]
    assert row["error"] == pytest.approx(0.007, rel=0.15)


@pytest.mark.parametrize(("name", "bits", "error"), [("e2m3", 6, 0.028), ("e2m1", 4, 0.11)])
def test_narrow_formats_send_their_bits(perf, name, bits, error):
    (row,) = perf("--format", name).succeeded().report["results"]
    assert row["wire_share"] == pytest.approx((bits + 0.25) / 16, rel=0.01)
    assert row["error"] == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize("name", ["e2m3", "e2m1"])
@pytest.mark.parametrize("collective", ["reduce_scatter", "all_reduce", "broadcast", "all_to_all"])
def test_narrow_formats_are_right_in_rows_that_end_inside_a_byte(perf, name, collective):
    flags = ["--format", name, "--collective", collective, "--form", "both", "--columns", "333"]
    assert perf(*flags, ranks=3).succeeded().report["wrong"] == 0


def test_float_sends_about_a_quarter(perf):
    (row,) = perf("-d", "float").succeeded().report["results"]
    assert row["wire_share"] == pytest.approx((1 + 4 / 128) / 4, rel=0.01)


def test_chunked_gathers_are_right_and_the_setting_is_recorded(perf):
    report = perf("-e", "1M", "-f", "16", env={"FP8COMM_CHUNK_BYTES": "128K"}).succeeded().report
    assert report["wrong"] == 0
    assert report["environment"]["variables"]["FP8COMM_CHUNK_BYTES"] == "128K"


def test_one_rank_sends_nothing(perf):
    run = perf(ranks=1).succeeded()
    assert "One rank sends nothing" in run.stdout
    assert (run.report["results"][0]["wire_bytes"], run.table[0][17]) == (0, "N/A")


def test_without_checks_nothing_is_called_right(perf):
    run = perf("-c", "0").succeeded()
    assert run.report["wrong"] is None
    assert run.table[0][8] == "N/A"
    assert "OK" not in run.stdout


def test_sizes_parse_as_people_type_them(perf):
    run = perf("-b", "1 MB", "--maxbytes=2MiB", "-i", "512k")
    assert sizes(run) == [1024 * KIB, 1536 * KIB, 2048 * KIB]


def test_sizes_round_to_whole_rows_and_are_not_repeated(perf):
    assert sizes(perf("-b", "0", "-e", "40", "-i", "1", "--columns", "3")) == [4, 8, 12, 24, 36]


def test_the_choice_of_transport_is_explained(perf):
    run = perf("--transport", "auto", env={"CUDA_VISIBLE_DEVICES": ""}).succeeded()
    assert "# Transport: mpi, since " in run.stdout
    assert "timings are the CPU's" in run.report["environment"]["caveat"]
