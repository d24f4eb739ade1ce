"""The tables of docs/predictions.md, in Markdown."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace

from .call import GPUS_PER_NODE, MIB, Call, Collective, cut
from .inputs import RINGS, TREES, Inputs
from .stages import stages_of
from .transports import Transport, over_nccl_us, over_peer_us, speed_up
from .wire import moving_us
from .wire_bound import MEASUREMENTS, fitted_gbps, predicted

TIMES = "\N{MULTIPLICATION SIGN}"
GPUS = (16, 64, 256, 1024, 4096, 16384)
SEARCHED = [1 << power for power in range(16, 35)]  # 64 KiB to 16 GiB.
SHOWN = [MIB << power for power in range(0, 15, 2)]
LARGE_CHUNK_MIB = 4096
IN_NODE: dict[str, Transport] = {"NCCL": over_nccl_us, "peer": over_peer_us}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def size_name(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def paying_sizes(pays: Callable[[int], bool]) -> str:
    """Names each run of the searched sizes at which FP8 wins: it may lose again at larger ones."""
    runs = [list(run) for wins, run in itertools.groupby(SEARCHED, pays) if wins]
    names = [
        f"from {size_name(run[0])}"
        if run[-1] == SEARCHED[-1]
        else " to ".join(map(size_name, sorted({run[0], run[-1]})))
        for run in runs
    ]
    return "always" if runs == [SEARCHED] else "; ".join(names) or "never"


def _markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _ratio(value: float) -> str:
    return f"{value:.2f}{TIMES}"


def _pays(inputs: Inputs, gpus: Sequence[int]) -> str:
    def cell(collective: Collective, ranks: int, transport: Transport) -> str:
        return paying_sizes(
            lambda size: speed_up(inputs, Call(collective, ranks, size), transport) > 1
        )

    settings = [(GPUS_PER_NODE, name) for name in IN_NODE] + [(ranks, "NCCL") for ranks in gpus]
    return _markdown(
        ["predicted to pay", *(collective.value for collective in Collective)],
        (
            [f"{ranks:,} GPUs, {name}", *(cell(each, ranks, IN_NODE[name]) for each in Collective)]
            for ranks, name in settings
        ),
    )


def _speed_ups(
    inputs: Inputs, collective: Collective, ranks: int, transport: Transport
) -> list[str]:
    return [_ratio(speed_up(inputs, Call(collective, ranks, size), transport)) for size in SHOWN]


def _nvlink(inputs: Inputs, _: Sequence[int]) -> str:
    return _markdown(
        ["predicted", "over", *map(size_name, SHOWN)],
        (
            [collective.value, name, *_speed_ups(inputs, collective, GPUS_PER_NODE, transport)]
            for collective in Collective
            for name, transport in IN_NODE.items()
        ),
    )


def _bytes(inputs: Inputs, _: Sequence[int]) -> str:
    call = Call(Collective.ALL_GATHER, GPUS_PER_NODE, 256 * MIB)
    chunks = cut(call, inputs.chunk_mib)
    cast, decode = (stage.memory_us for stage in stages_of(inputs, call, chunks))
    bf16, fp8 = (
        moving_us((call.ranks - 1) * size, inputs.nvlink_gbps)
        for size in (chunks.wide, chunks.slot)
    )
    cases = {
        "wire, then decode": fp8 + decode,
        "cast, wire, then decode": cast + fp8 + decode,
        "wire and decode fused": max(fp8, decode),
        "cast, then wire and decode fused": cast + max(fp8, decode),
    }
    return _markdown(
        ["a gather, by bytes alone", "predicted"],
        ([name, _ratio(bf16 / time)] for name, time in cases.items()),
    )


def _network(inputs: Inputs, gpus: Sequence[int]) -> str:
    large = replace(inputs, chunk_mib=LARGE_CHUNK_MIB)
    last = f"{size_name(SHOWN[-1])} in chunks of {size_name(LARGE_CHUNK_MIB * MIB)}"
    return _markdown(
        ["predicted", "GPUs", *map(size_name, SHOWN), last],
        (
            [
                collective.value,
                f"{ranks:,}",
                *_speed_ups(inputs, collective, ranks, over_nccl_us),
                _ratio(speed_up(large, Call(collective, ranks, SHOWN[-1]), over_nccl_us)),
            ]
            for collective in Collective
            for ranks in gpus
        ),
    )


def _check(inputs: Inputs, _: Sequence[int]) -> str:
    rows = []
    for each in MEASUREMENTS:
        call, prediction = each.call, predicted(inputs, each)
        dtype = "bf16" if call.width == 2 else "fp32"
        name = f"{call.collective.value}, {size_name(call.size)} of {dtype}"
        measured = [
            f"{_ratio(value)} ({prediction / value - 1:+.0%})" if value else ""
            for value in (each.tuned, each.defaults, each.all_to_all)
        ]
        rate = f"{fitted_gbps(each):.2f}"
        rows.append([name, str(call.ranks), rate, _ratio(prediction), *measured])
    baselines = ["measured (error)", "with NCCL's defaults", "against an all-to-all"]
    return _markdown(["collective", "ranks", "fitted GB/s", "predicted", *baselines], rows)


def _inputs(inputs: Inputs, _: Sequence[int]) -> str:
    rows = []
    for each in fields(inputs):
        value = getattr(inputs, each.name)
        source = each.metadata["source"] if value == each.default else "given as a flag"
        rows.append([f"`{flag_of(each.name)}`", f"{value:g}", source])
    return _markdown(["flag", "value", "source"], rows)


def _protocols(_: Inputs, __: Sequence[int]) -> str:
    rows = []
    for each in (*RINGS, *TREES):
        numbers = (each.start_us, each.nvlink_hop_us, each.network_hop_us, each.share)
        rows.append([each.name, *(f"{number:g}" for number in numbers)])
    return _markdown(
        ["NCCL's tuner", "start, µs", "NVLink hop, µs", "network hop, µs", "share of the rate"],
        rows,
    )


# Each takes the inputs, and the counts of GPUs beyond one node.
TABLES: dict[str, Callable[[Inputs, Sequence[int]], str]] = {
    "pays": _pays,
    "nvlink": _nvlink,
    "bytes": _bytes,
    "network": _network,
    "check": _check,
    "inputs": _inputs,
    "protocols": _protocols,
}
