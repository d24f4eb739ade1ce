"""The verdict of `fp8comm bench` on given timings, and its flags. Figures are worked by hand."""

import pytest

from fp8comm import _recipe, _routing
from fp8comm._bench import cases, options, report, verdict
from fp8comm._bench.cases import Case
from fp8comm._bench.results import Call, Environment, Results, Row
from fp8comm._bench.verdict import Forecast, Setting, pays_from, seconds_at

SIZE = 200_000_000
# Milliseconds at SIZE, of gathers and of reduce-scatters.
SLOW_LINK = ({"bf16": 10, "e2m5": 5, "fp6": 5}, {"bf16": 12, "block": 8, "fp4": 8})
FAST_LINK = ({"bf16": 10, "e2m5": 14, "fp6": 15}, {"bf16": 12, "block": 13, "fp4": 16})


def timings(link, peer=False):
    return {
        Case(collective, recipe, peer and recipe != "bf16"): {SIZE: milliseconds / 1e3}
        for collective, times in zip(("all_gather", "reduce_scatter"), link, strict=True)
        for recipe, milliseconds in times.items()
    }


def forecast(curves, tokens=1000, overlaps=True):
    """A thousand tokens take 1 ms forward and 2 ms backward."""
    return Forecast(curves, SIZE // 2, tokens, 2e14, overlaps)


@pytest.mark.parametrize(
    ("fp8", "expected"),
    [
        ([9, 9, 9], 1),
        ([11, 9, 9], 4),
        ([9, 11, 9], 16),
        ([9, 10, 9], 16),
        ([9, 9, 11], None),
    ],
)
def test_fp8_pays_from_where_it_wins_at_every_larger_size(fp8, expected):
    assert pays_from(dict(zip((1, 4, 16), fp8, strict=True)), {1: 10, 4: 10, 16: 10}) == expected


@pytest.mark.parametrize(
    ("size", "seconds"), [(1, 5), (100, 5), (250, 6.5), (400, 8), (1000, 14), (3200, 40)]
)
def test_times_below_between_and_beyond_the_measured_sizes(size, seconds):
    assert seconds_at({100: 5, 400: 8, 1600: 20}, size) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("tokens", "overlaps", "stock", "ours"),
    [
        (1000, True, 10 + 22, 5 + 13),
        (6000, True, 10 + 22, 6 + 13),
        (8000, True, 10 + 22, 8 + 16),
        (20_000, True, 20 + 40, 20 + 40),
        (1000, False, 3 + 32, 3 + 18),
    ],
)
def test_a_step(tokens, overlaps, stock, ours):
    step = forecast(timings(SLOW_LINK), tokens, overlaps)
    assert step.seconds(Setting()) == pytest.approx(stock / 1e3)
    assert step.seconds(Setting("e2m5", "block")) == pytest.approx(ours / 1e3)
    assert step.gain(Setting("e2m5", "block")) == pytest.approx(stock / ours)


def test_on_a_slow_link_it_pays():
    assert report.verdict(forecast(timings(SLOW_LINK))).endswith(
        "Verdict: FP8 pays here. Expect 1.78x for this unit:\n"
        "  FP8COMM_ENABLE=1 torchrun ...\n"
        "  or fp8comm.enable(model)"
    )


@pytest.mark.parametrize(
    "link", [FAST_LINK, ({"bf16": 10, "e2m5": 9.7}, {"bf16": 12, "block": 11.6})]
)
def test_where_it_is_slower_or_barely_faster_it_does_not_pay(link):
    text = report.verdict(forecast(timings(link)))
    assert text.endswith("Verdict: FP8 does not pay here, for this unit. Leave it off.")
    assert "enable" not in text.lower()


def test_where_matmuls_hide_the_link_it_does_not_pay():
    text = report.verdict(forecast(timings(SLOW_LINK), tokens=32_000))
    assert "FP8 does not pay here" in text
    assert text.endswith("It would pay at 8,000 token(s).")


def test_a_unit_that_auto_may_leave_wide_gets_named_recipes():
    text = report.verdict(Forecast(timings(SLOW_LINK), 10_000_000, 1000, 2e14, True))
    assert text.endswith(
        "for this unit:\n"
        '  fp8comm.enable(model, weights=fp8comm.Recipe("block", "e2m5"), grads="block")'
    )


def test_a_direction_that_loses_is_left_to_pytorch():
    text = report.verdict(forecast(timings((SLOW_LINK[0], {"bf16": 12, "block": 18}))))
    assert text.endswith(
        "Expect 1.45x for this unit:\n"
        "  FP8COMM_ENABLE=grads=none torchrun ...\n"
        "  or fp8comm.enable(model, grads=None)"
    )


def test_fewer_bits_are_offered_but_are_not_the_advice():
    link = (SLOW_LINK[0] | {"fp6": 4}, SLOW_LINK[1] | {"fp4": 4})
    advice, offer = report.verdict(forecast(timings(link))).split("Fewer bits would give 2.67x")
    assert "FP8COMM_ENABLE=1 " in advice
    assert "FP8COMM_ENABLE=weights=fp6,grads=fp4 " in offer
    assert 'fp8comm.enable(model, weights="fp6", grads="fp4")' in offer


@pytest.mark.parametrize("shares_a_gpu", [False, True])
def test_peer_memory_is_advised_only_where_it_can_be_compared(shares_a_gpu):
    curves = timings(FAST_LINK) | timings(SLOW_LINK, peer=True)
    rows = [Row(case, SIZE, curves[case][SIZE], 1, Call(0, 2, 2, 2, 1, 0)) for case in curves]
    results = Results(Environment("nccl", [], shares_a_gpu, {}, {}), rows=rows)
    text = report.verdict(forecast(results.curves()))
    assert ("FP8COMM_TRANSPORT=peer FP8COMM_ENABLE=1 " in text) == (not shares_a_gpu)
    assert ("does not pay here" in text) == shares_a_gpu


@pytest.mark.parametrize(
    ("flag", "texts", "value"),
    [
        ("parameters", ["1.5B", "1500m", "1.5e9", "1,500,000,000", "1_500_000_000"], 1_500_000_000),
        ("max-size", ["8M", "8m", "8MiB", " 8 MB ", "8388608"], 8 << 20),
        ("seconds", ["30", "30s", "30.0"], 30),
    ],
)
def test_numbers_as_users_type_them(flag, texts, value):
    for text in texts:
        assert getattr(options.parse([f"--{flag}={text}"]), flag.replace("-", "_")) == value


@pytest.mark.parametrize("text", ["", "0", "-3", "many", "1,5B", "4x", "nan", "1e999"])
def test_a_bad_number_is_named(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        options.parse([f"--tokens={text}"])
    assert f"--tokens: it is {text!r}; it takes a number" in capsys.readouterr().err


def test_it_advises_the_recipes_that_enable_defaults_to():
    for direction, name in (("weights", verdict.AUTO_WEIGHTS), ("grads", verdict.AUTO_GRADS)):
        auto = _routing.as_choice("enable", direction, "auto").recipe
        assert _recipe.as_recipe("bench", cases.RECIPES[name]) == auto
