"""Times NCCL's bare calls and ours among real wire-bound ranks. Run it under torchrun.

emulated.py makes a machine of the bare timings, and must predict the others from it.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import calls
import launch
import placement
import report
from fp8comm._compat import links
from published import MIB, Call

BARE_SIZES, SIZE = (32 * MIB, 256 * MIB), 512 * MIB
ROUNDS = 3


def microseconds(work: Callable[[], object], device: torch.device) -> float:
    work()
    return 1e6 * statistics.median(placement.seconds(work, device.type) for _ in range(ROUNDS))


def link_of_our_reductions(device: torch.device) -> Any:  # noqa: ANN401
    """Sends are as fast as their communicator's channels allow, so they are timed on ours."""
    made, make = [], links.make_link

    def make_and_keep(*arguments: Any) -> object:  # noqa: ANN401
        made.append(make(*arguments))
        return made[-1]

    with mock.patch.object(links, "make_link", make_and_keep):
        calls.ours(Call.REDUCE_SCATTER, calls.random_tensor(MIB, device))()
    if len(made) > 1:
        raise ValueError(
            "the ranks must be on one node, and too few for its link to have subgroups"
        )
    # Two ranks need no link, and Gloo serves as its own.
    return made[0] if made else dist.group.WORLD


def exchange(link: Any, whole: torch.Tensor) -> Callable[[], object]:  # noqa: ANN401
    sizes = [0 if rank == link.rank() else len(whole) // link.size() for rank in range(link.size())]
    sent, received = whole[: sum(sizes)], torch.empty_like(whole[: sum(sizes)])
    return lambda: link.alltoall_base(received, sent, sizes, sizes).wait()


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    device, results = launch.start(arguments)
    shrink = 1024 if arguments.tiny else 1
    link = link_of_our_reductions(device)

    bare: dict[str, dict[int, float]] = {call.label: {} for call in Call}
    for size in BARE_SIZES:
        whole = calls.random_tensor(size // shrink, device)
        for call in Call:
            make = (
                partial(exchange, link) if call is Call.ALL_TO_ALL else partial(calls.stock, call)
            )
            time = bare[call.label][whole.nbytes] = microseconds(make(whole), device)
            results.say(f"bare {call.label:<16}{whole.nbytes / MIB:>6.0f} MiB{time / 1e3:>9.1f} ms")
    ours = {}
    whole = calls.random_tensor(SIZE // shrink, device)
    for call in calls.COLLECTIVES:
        time = ours[call.label] = microseconds(calls.ours(call, whole), device)
        results.say(f"FP8  {call.label:<16}{whole.nbytes / MIB:>6.0f} MiB{time / 1e3:>9.1f} ms")
    results.figures |= {"bare_us": bare, "bytes": whole.nbytes, "fp8_us": ours}
    launch.end(results.close())


if __name__ == "__main__":
    main()
