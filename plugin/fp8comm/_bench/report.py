"""The text that rank 0 prints. It is plain and names no host, so that it can be pasted anywhere."""

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fp8comm._bench.cases import BF16, GATHER, RECIPES, RECIPES_OF, Case, fp8_cases
from fp8comm._bench.options import Options
from fp8comm._bench.results import Curve, Environment, Results, Row
from fp8comm._bench.verdict import AUTO_GRADS, AUTO_WEIGHTS, Forecast, Setting, pays_from

_WIDTH = 100
_CELL = 8


def say(text: str) -> None:
    print(text, flush=True)


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def _fact(name: str, text: str) -> str:
    return _wrap(f"{name:<13}{text}", " " * 13)


def _bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 0.1 else f"{1e3 * seconds:.0f}"


def header(environment: Environment) -> str:
    devices = Counter(rank["device"] for rank in environment.ranks)
    place = ", ".join(f"{count} on {name}" for name, count in devices.items())
    variables = " ".join(f"{name}={value}" for name, value in environment.variables.items())
    lines = [
        "fp8comm bench",
        _fact("versions", ", ".join(map(" ".join, environment.versions.items()))),
        _fact("ranks", f"{place}; {environment.nodes} node(s); over {environment.transport}"),
        _fact("variables", variables or "none"),
    ]
    return "\n".join(lines + ([_fact("note", environment.caveat)] if environment.caveat else []))


def peer_memory(environment: Environment, obstacle: str | None) -> str:
    if obstacle:
        return _fact("peer memory", f"not measured: {obstacle}")
    if reason := environment.incomparable(Case(GATHER, peer=True)):
        return _fact("peer memory", f"connected. It has times and no speed-ups: {reason}")
    return _fact("peer memory", "connected")


def rounding(errors: Mapping[Case, float]) -> str:
    lines = ["\nRelative error on Gaussian values:"]
    for collective, recipes in RECIPES_OF.items():
        cells = (f"{recipe} {errors[Case(collective, recipe)]:.4f}" for recipe in recipes)
        lines.append(f"  {collective:<16}{', '.join(cells)}")
    return "\n".join(lines)


def _columns(with_peer: bool) -> list[tuple[str, bool]]:
    return [(recipe, peer) for peer in (False, True)[: 1 + with_peer] for recipe in RECIPES]


def _line(size: str, collective: str, cells: Sequence[str], elapsed: str = "") -> str:
    figures = "".join(f" {cell:>{_CELL - 1}}" for cell in cells)
    return f"{size:>9}  {collective:<14}{figures}{elapsed:>4}".rstrip()


def table_head(with_peer: bool) -> str:
    columns = _columns(with_peer)
    lines = ["\nSpeed-ups over PyTorch's bf16, casts included, by the size of the whole tensor:"]
    if with_peer:
        lines.append(_line("", "", ["", *("peer" if peer else "" for _, peer in columns)]))
    lines.append(_line("size", "collective", ["bf16 ms", *(name for name, _ in columns)], "s"))
    return "\n".join(lines)


def table_line(
    environment: Environment, rows: Sequence[Row], with_peer: bool, elapsed: float
) -> str:
    """For the rows of one collective at one size, of which the first is the baseline."""
    baseline = rows[0]
    cells = {}
    for row in rows:
        if row.checked.wrong:
            cell = "WRONG"
        elif row is baseline:
            cell = _milliseconds(row.seconds)
        elif environment.incomparable(row.case):
            cell = f"{_milliseconds(row.seconds)}ms"
        else:
            cell = f"{baseline.seconds / row.seconds:.2f}x"
        cells[row.case.recipe, row.case.peer] = cell
    figures = [cells.get(column, "-") for column in [(BF16, False), *_columns(with_peer)]]
    return _line(_bytes(baseline.size), baseline.case.collective, figures, f"{elapsed:.0f}")


def stop(size: int, lacking: str) -> str:
    return f"Sizes from {_bytes(size)} are left out, for lack of {lacking}."


def _pays_from(curves: Mapping[Case, Curve]) -> list[str]:
    lines = ["Faster than bf16 from:"]
    for collective in RECIPES_OF:
        cells: dict[bool, list[str]] = {}
        for case in filter(curves.__contains__, fp8_cases(collective, with_peer=True)):
            size = pays_from(curves[case], curves[case.baseline])
            since = _bytes(size) if size else "no size measured"
            cells.setdefault(case.peer, []).append(f"{case.recipe}: {since}")
        for peer, texts in cells.items():
            lines.append(f"  {collective + (', peer' if peer else ''):<22}{'; '.join(texts)}")
    return lines


def _usage(setting: Setting, forecast: Forecast) -> list[str]:
    """The ways to get that setting."""
    chosen = {"weights": (setting.weights, AUTO_WEIGHTS), "grads": (setting.grads, AUTO_GRADS)}
    changed = {
        name: None if recipe == BF16 else recipe
        for name, (recipe, auto) in chosen.items()
        if recipe != auto or forecast.may_be_left_wide
    }
    variable = ",".join(f"{name}={recipe or 'none'}" for name, recipe in changed.items()) or "1"
    arguments = "".join(f", {name}={recipe!r}" for name, recipe in changed.items())
    peer = "FP8COMM_TRANSPORT=peer " if setting.peer else ""
    call = f"{f'{peer}and ' if peer else ''}fp8comm.enable(model{arguments})".replace("'", '"')
    if AUTO_WEIGHTS in changed.values():
        # That recipe has no name, so the variable cannot ask for it.
        spelled = f'fp8comm.Recipe("{RECIPES[AUTO_WEIGHTS].scaling}", "{AUTO_WEIGHTS}")'
        return ["  " + call.replace(f'"{AUTO_WEIGHTS}"', spelled)]
    return [f"  {peer}FP8COMM_ENABLE={variable} torchrun ...", f"  or {call}"]


def _forecast_table(forecast: Forecast, settings: Sequence[Setting]) -> list[str]:
    lines = [
        _wrap(
            f"Forecast of forward and backward, for an FSDP unit of {forecast.parameters:,} "
            f"parameters and {forecast.tokens:,} tokens a rank (--parameters, --tokens). Its "
            f"matmuls take {_milliseconds(forecast.matmul_seconds)} ms at the measured "
            f"{forecast.matmul_rate / 1e12:.3g} TFLOP/s; other work would lessen the gain."
        )
    ]
    largest = min(max(forecast.curves[case]) for case in Setting().cases())
    if forecast.size > largest:
        lines.append(
            f"Times for its {_bytes(forecast.size)} are scaled up from those of {_bytes(largest)}."
        )
    for setting in dict.fromkeys(filter(forecast.covers, settings)):
        name = f"weights {setting.weights}, grads {setting.grads}{', peer' if setting.peer else ''}"
        seconds, gain = forecast.seconds(setting), forecast.gain(setting)
        lines.append(f"  {name:<34}{_milliseconds(seconds):>8} ms{gain:>7.2f}x")
    return lines


def verdict(forecast: Forecast) -> str:
    advice, narrower = forecast.advice(), forecast.narrower_advice()
    recipes = [(AUTO_WEIGHTS, AUTO_GRADS), ("fp6", "fp4")]
    usual = [Setting(*pair, peer) for peer in (False, True) for pair in recipes]
    shown = [Setting(), *usual, advice, narrower or advice]
    lines = [*_pays_from(forecast.curves), "", *_forecast_table(forecast, shown), ""]

    if advice != Setting():
        lines.append(f"Verdict: FP8 pays here. Expect {forecast.gain(advice):.2f}x for this unit:")
        lines += _usage(advice, forecast)
    else:
        lines.append("Verdict: FP8 does not pay here, for this unit. Leave it off.")
        halved = (forecast.tokens >> n for n in range(1, forecast.tokens.bit_length()))
        paying = (n for n in halved if replace(forecast, tokens=n).advice() != Setting())
        if tokens := next(paying, None):
            lines.append(f"Its matmuls outweigh its traffic. It would pay at {tokens:,} token(s).")
    if narrower is not None:
        gain = forecast.gain(narrower)
        lines.append(f"Fewer bits would give {gain:.2f}x, with more rounding, so watch the loss:")
        lines += _usage(narrower, forecast)
    return "\n".join(lines)


def conclusion(results: Results, options: Options) -> None:
    say("")
    for failure in results.failures:
        say(_wrap(f"FAILED: {failure}.", " " * 8))
    if results.has_wrong_bits:
        say("Verdict: fp8comm gives wrong results here. Do not use it, and report this output.")
        return
    if results.environment is not None:
        forecast = Forecast(
            results.curves(),
            options.parameters,
            options.tokens,
            results.matmul_rate,
            overlaps=results.environment.on_gpu,
        )
        if forecast.covers(Setting()):
            say(f"All {len(results.rows)} checked results had the right bits.\n")
            say(verdict(forecast))
            return
    say("No verdict: too little was measured.")
