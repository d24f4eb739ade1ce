import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "perf"))

from model.__main__ import main  # noqa: E402
from model.call import MIB, Call, Chunks, Collective, cut, slot_bytes  # noqa: E402
from model.inputs import Inputs  # noqa: E402
from model.stages import Stage, stages_of  # noqa: E402
from model.tables import TABLES, paying_sizes  # noqa: E402
from model.transports import (  # noqa: E402
    host_us,
    over_nccl_us,
    over_peer_us,
    pipeline_us,
    speed_up,
)
from model.wire import nccl_us  # noqa: E402
from model.wire_bound import MEASUREMENTS, fitted_gbps, predicted  # noqa: E402

GATHER, SCATTER, REDUCE = Collective
GIB = 1024 * MIB
PAGE = ROOT / "docs/predictions.md"
# For sums by hand: in a microsecond, memory moves 1,000 bytes, NVLink 100 and the network 10.
ROUND = Inputs(
    **dict.fromkeys((each.name for each in fields(Inputs) if each.name.endswith("_us")), 0),
    copy_gbps=1,
    quantize_share=1,
    dequantize_share=1,
    sum_share=1,
    requantize_share=1,
    nvlink_gbps=0.1,
    network_gbps=0.01,
    switch_share=0,
)
# Of a shard of 1,024 elements.
SLOT, WIDE = 16 + 1024 + 32, 2048


@pytest.mark.parametrize(("elements", "size"), [(1, 48), (512, 544), (513, 576), (1024, SLOT)])
def test_a_slot_has_a_header_and_padding(elements, size):
    assert slot_bytes(elements) == size


def test_chunks_are_those_that_the_library_was_seen_to_make():
    slot = 132 * MIB // 8 + 16
    assert cut(Call(GATHER, 8, 256 * MIB), 256) == Chunks(1, slot, 32 * MIB)
    assert cut(Call(GATHER, 8, 4 * GIB), 256) == Chunks(16, slot, 32 * MIB)


def test_the_smallest_slot_gives_a_gather_more_room_than_a_reduction():
    assert cut(Call(GATHER, 16384, GIB), 256) == Chunks(2, 16 + 16384 + 512, 32768)
    assert cut(Call(SCATTER, 16384, GIB), 256) == Chunks(4, 16 + 8192 + 256, 16384)


@pytest.mark.parametrize(
    ("call", "time"),
    [
        (Call(GATHER, 8, 0), 6.6 + 7 * 0.6),
        (Call(SCATTER, 16, 0), 6.6 + 14 * 1 + 2.7),
        (Call(REDUCE, 1024, 0), 6.8 + 2 * (7 * 0.6 + 7 * 5)),
        (Call(GATHER, 8, 3_600_000_000), 8.4 + 7 * 3.4 + 8750),
        (Call(GATHER, 16, 6_400_000_000), 8.4 + 14 * 3.4 + 14 + 15000),
        (Call(REDUCE, 8, 272_000_000), 25 + 1000),
    ],
)
def test_nccl_takes_its_fastest_algorithm(call, time):
    assert nccl_us(Inputs(), call) == pytest.approx(time)


def test_the_stages_of_an_all_reduce_on_four_nodes():
    call = Call(REDUCE, 32, 32 * WIDE)
    inputs = replace(ROUND, nvlink_exchange_us=5, network_exchange_us=7, message_us=2)
    stages = stages_of(inputs, call, cut(call, 256))
    assert [stage.memory_us * 1000 for stage in stages] == pytest.approx(
        [28 * (WIDE + SLOT), 3 * (WIDE + 8 * SLOT), WIDE + 11 * SLOT, 32 * (SLOT + WIDE)]
    )
    ring = 14 + 28 * 1.9 + 3 * 4 + 31 * SLOT / (80 * 0.92)  # LL128, over eight ports.
    assert [stage.wire_us for stage in stages] == pytest.approx(
        [5 + 28 * SLOT / 100, 7 + 3 * 2 + 3 * SLOT / 10, ring, 0]
    )
    assert [stage.messages for stage in stages] == [14, 6, 0, 0]


@pytest.mark.parametrize(("chunks", "time"), [(1, 13), (2, 23), (3, 36), (4, 46)])
def test_the_wire_idles_between_pairs_of_chunks(chunks, time):
    assert pipeline_us([Stage(1, 10), Stage(2)], chunks, 0) == time


def test_slow_kernels_hide_the_wire():
    assert pipeline_us([Stage(10, 1), Stage(20)], 4, 0.5) == 4 * 31


def test_a_reduce_scatter_over_nccl_is_its_three_steps_or_the_hosts_time():
    call = Call(SCATTER, 8, 8 * WIDE)
    steps = 7 * (WIDE + SLOT) / 1000 + 7 * SLOT / 100 + (7 * SLOT + 2 * WIDE) / 1000
    assert over_nccl_us(ROUND, call) == pytest.approx(steps)
    assert over_nccl_us(replace(ROUND, host_step_us=100), call) == 300


def test_host_time_is_the_measured_one_and_grows_with_the_ranks():
    assert host_us(Inputs(), Call(GATHER, 8, 256 * MIB)) == pytest.approx(69, rel=0.01)
    assert host_us(Inputs(), Call(GATHER, 8, 4 * GIB)) == pytest.approx(989, rel=0.01)
    inputs = replace(ROUND, host_rank_us=1, host_message_us=10)
    assert host_us(inputs, Call(SCATTER, 1024, MIB)) == 2 * 1024 + 10 * 2 * (7 + 127)


def test_a_peer_read_takes_the_longer_of_link_and_memory():
    call, cast = Call(GATHER, 8, 8 * WIDE), (WIDE + SLOT) / 1000
    assert over_peer_us(ROUND, call) == pytest.approx(cast + 7 * SLOT / 100)
    assert over_peer_us(replace(ROUND, nvlink_gbps=1e6), call) == pytest.approx(cast + 8 * cast)


@pytest.mark.parametrize(
    ("collective", "size", "time"),
    [(GATHER, MIB, 50), (REDUCE, MIB, 71), (GATHER, GIB, 116), (REDUCE, GIB, 200)],
)
def test_further_peer_rounds_cost_signals_and_kernels(collective, size, time):
    inputs = Inputs(copy_gbps=1e15, nvlink_gbps=1e15, peer_call_us=50, peer_round_us=20)
    inputs = replace(inputs, kernel_us=1)
    assert over_peer_us(inputs, Call(collective, 8, size)) == pytest.approx(time)


def test_peer_memory_is_refused_across_nodes():
    with pytest.raises(ValueError, match="one node, not 2"):
        over_peer_us(Inputs(), Call(GATHER, 16, MIB))


@pytest.mark.parametrize("transport", [over_nccl_us, over_peer_us])
@pytest.mark.parametrize("collective", Collective)
def test_a_slow_link_gives_the_ratio_of_bytes(collective, transport):
    slow = Inputs(nvlink_gbps=1e-3, switch_share=0)
    ratio = speed_up(slow, Call(collective, 8, GIB), transport)
    assert ratio == pytest.approx(2 / (1 + 4 / 128), rel=1e-4)


@pytest.mark.parametrize(
    ("pays", "words"),
    [
        (lambda size: True, "always"),
        (lambda size: False, "never"),
        (lambda size: size > 5 * MIB, "from 8 MiB"),
        (lambda size: size < MIB, "64 KiB to 512 KiB"),
        (lambda size: size == MIB or size >= GIB, "1 MiB; from 1 GiB"),
    ],
)
def test_every_run_of_paying_sizes_is_named(pays, words):
    assert paying_sizes(pays) == words


def test_the_fit_sees_only_the_baseline():
    gather = replace(MEASUREMENTS[0], baseline_ms=134.217728)
    assert fitted_gbps(gather) == pytest.approx(1)
    assert predicted(Inputs(), replace(gather, tuned=9, defaults=9)) == predicted(Inputs(), gather)


def test_the_page_holds_the_scripts_tables(capsys):
    main([])
    printed = capsys.readouterr().out.strip().split("\n\n")
    page = PAGE.read_text(encoding="utf-8") + "\n"
    for name, table in zip(TABLES, printed, strict=True):
        assert f"<!-- table: {name} -->\n{table}\n\n" in page, "run perf.model with --update"


def test_update_rewrites_only_the_tables(tmp_path):
    copy = tmp_path / "page.md"
    copy.write_bytes(PAGE.read_bytes())
    main(["--update", str(copy), "--peer-call-us", "1e6"])
    text = copy.read_text(encoding="utf-8")
    assert "| 8 GPUs, peer | never | never | never |" in text
    assert "| `--peer-call-us` | 1e+06 | given as a flag |" in text
    main(["--update", str(copy)])
    assert copy.read_bytes() == PAGE.read_bytes()


def test_flags_choose_the_table_and_the_gpus(capsys):
    main(["--table", "pays", "--gpus", "24"])
    settings = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert settings == ["| 8 GPUs, NCCL", "| 8 GPUs, peer", "| 24 GPUs, NCCL"]


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--nvlink-gbps", "0", "is 0; it takes 1e-06 to"),
        ("--copy-gbps", "inf", "is inf; it takes"),
        ("--chunk-mib", "nan", "is nan; it takes"),
        ("--kernel-us", "-1", "is -1; it takes 0 to"),
        ("--kernel-us", "soon", "invalid number value: 'soon'"),
        ("--gpus", "8", "is '8'; it takes multiples of 8 from 16"),
        ("--gpus", "16,20", "is '16,20'; it takes multiples of 8"),
        ("--gpus", "many", "is 'many'; it takes"),
        ("--table", "speed", "invalid choice: 'speed'"),
        ("--update", "missing.md", "[Errno 2] No such file"),
        ("--update", "bare.md", "bare.md has no line '<!-- table: pays -->'"),
    ],
)
def test_a_bad_flag_is_named(flag, value, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bare.md").write_text("Words.\n")
    with pytest.raises(SystemExit, match="2"):
        main([flag, value])
    assert f"argument {flag}: {words}" in capsys.readouterr().err
    assert Path("bare.md").read_text() == "Words.\n"
