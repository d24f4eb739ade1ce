"""Writes the results in the sweep's JSON format, a file for each case, and plots them."""

import json
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fp8comm._bench import report
from fp8comm._bench.cases import ALL_REDUCE, COLUMNS, GATHER, RECIPES, RECIPES_OF, Case, fp8_cases
from fp8comm._bench.options import Options, RefusalError
from fp8comm._bench.results import Environment, Results, Row
from fp8comm._bench.verdict import pays_from
from fp8comm._recipe import format_name

_FORMAT_VERSION = 1
_TYPE = "bfloat16"


def prepare(options: Options) -> None:
    """Refuses now what would otherwise fail after all the measuring."""
    if options.plot and find_spec("matplotlib") is None:
        raise RefusalError("--plot needs matplotlib; run `pip install matplotlib`")
    try:
        folder = next(path for path in (options.output, *options.output.parents) if path.exists())
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RefusalError(
            f"cannot write to {options.output} ({error.strerror}); give another --output"
        ) from None


def _speed(row: Row, ranks: int) -> dict[str, float]:
    algbw = row.size / row.seconds / 1e9
    passes = 2 if row.case.collective == ALL_REDUCE else 1
    busbw = algbw * passes * (ranks - 1) / ranks
    return {"time_us": 1e6 * row.seconds, "algbw": algbw, "busbw": busbw}


def _result(row: Row, baseline: Row, environment: Environment) -> dict[str, object]:
    ranks, elements, call = len(environment.ranks), row.size // 2, row.checked
    comparable = not environment.incomparable(row.case)
    by_peer_memory = "all" if call.peer_collectives == call.collectives else "some"
    return {
        "size": row.size,
        "count": elements if row.case.collective == ALL_REDUCE else elements // ranks,
        "type": _TYPE,
        "shape": [elements // COLUMNS, COLUMNS],
        "out_of_place": {
            "fp8": _speed(row, ranks),
            "baseline": _speed(baseline, ranks),
            "speedup": baseline.seconds / row.seconds if comparable else None,
            "wrong": call.wrong,
            "all_to_all": None,
            "speedup_over_all_to_all": None,
        },
        "in_place": None,
        "wire_bytes": call.wire_bytes,
        "wire_share": call.wire_bytes / call.original_bytes,
        "internode_bytes": call.internode_bytes,
        "internode_share": None,
        "error": None,
        "baseline_error": None,
        "by_peer_memory": by_peer_memory if row.case.peer else None,
    }


def _document(case: Case, all_rows: Sequence[Row], environment: Environment) -> dict[str, object]:
    rows = [row for row in all_rows if row.case == case]
    baselines = {row.size: row for row in all_rows if row.case == case.baseline}
    curves = ({row.size: row.seconds for row in some} for some in (rows, baselines.values()))
    recipe, incomparable = RECIPES[case.recipe], environment.incomparable(case)
    in_place = "; both sides run in place" if case.collective == ALL_REDUCE else ""
    return {
        "format_version": _FORMAT_VERSION,
        "config": {
            "collective": case.collective,
            "form": "both",
            "scaling": recipe.scaling,
            "format": format_name(recipe),
            "pow2": recipe.pow2,
            "stochastic": recipe.stochastic,
            "redop": "none" if case.collective == GATHER else "sum",
            "root": -1,
            "baseline": "wide",
            "baseline_note": f"torch.distributed's own over {environment.transport}{in_place}",
            "iters": min(row.timed_calls for row in rows),
            "warmup_iters": 0,
            "check": 1,
        },
        "environment": {
            "transport": environment.transport,
            "peer_memory": case.peer,
            "incomparable": incomparable,
            "wire_bound": environment.wire_bound,
            "caveat": environment.caveat,
            "ranks": environment.ranks,
            "nodes": environment.nodes,
            "versions": environment.versions,
            "variables": environment.variables,
        },
        "results": [_result(row, baselines[row.size], environment) for row in rows],
        "wrong": sum(row.checked.wrong for row in rows),
        "pays_from": {_TYPE: None if incomparable else pays_from(*curves)},
    }


def _plot(paths: Sequence[Path], picture: Path) -> None:
    # It imports matplotlib, which only --plot needs.
    from fp8comm._bench import plot

    plot.draw([curve for path in paths for curve in plot.read(path)], picture)


def write(results: Results, options: Options) -> None:
    """Replaces the files of an earlier run in that folder, so that two runs never mix."""
    if results.environment is None or not results.rows:
        return
    rows = list(results.rows)
    options.output.mkdir(parents=True, exist_ok=True)
    for collective in RECIPES_OF:
        paths = []
        for case in fp8_cases(collective, with_peer=True):
            path = options.output / f"{collective}.{case.recipe}{'.peer' if case.peer else ''}.json"
            if any(row.case == case for row in rows):
                document = _document(case, rows, results.environment)
                path.write_text(json.dumps(document, indent=2) + "\n")
                paths.append(path)
            else:
                path.unlink(missing_ok=True)
        picture = options.output / f"{collective}.png"
        if options.plot and paths:
            _plot(paths, picture)
        else:
            picture.unlink(missing_ok=True)
    report.say(f"\nWrote the JSON{' and the plots' if options.plot else ''} to {options.output}")
