"""Time and memory of an AdamW step, beside PyTorch's fused one."""

import statistics
import sys
import time

import torch
from torch import nn

import fp8comm
import report

FUSED, OURS = "torch, fused", "fp8comm"
Shapes = list[tuple[int, ...]]
# torch.cuda._sleep counts the cycles of a clock near 2 GHz.
CYCLES_PER_MS = 2_000_000


def llama_3_8b_shard(ranks: int) -> Shapes:
    width, kv_width, hidden, vocabulary = 4096, 1024, 14336, 128256
    attention: Shapes = [(width, width), (kv_width, width)] * 2
    block = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    whole = [(vocabulary, width), *block * 32, (width,), (vocabulary, width)]
    return [(rows // ranks, *rest) for rows, *rest in whole]


LLAMA = "Llama-3-8B, a shard of 8"
FULL: dict[str, Shapes] = {LLAMA: llama_3_8b_shard(8), "1,000 of [64, 64]": [(64, 64)] * 1000}
TINY: dict[str, Shapes] = {LLAMA: [(64, 256), (64,)], "20 of [8, 8]": [(8, 8)] * 20}


def state_bytes(optimizer: torch.optim.Optimizer, on_gpu: bool) -> int:
    """Takes the first step. On a GPU, the allocator's own count of what that left behind."""
    before = torch.cuda.memory_allocated() if on_gpu else 0
    optimizer.step()
    if on_gpu:
        return torch.cuda.memory_allocated() - before
    states = optimizer.state.values()
    return sum(x.nbytes for state in states for x in state.values() if torch.is_tensor(x))


def milliseconds(optimizer: torch.optim.Optimizer, on_gpu: bool) -> dict[str, float]:
    finish = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    finish()
    start = time.perf_counter()
    optimizer.step()
    times = {"host": 1e3 * (time.perf_counter() - start)}
    finish()
    times["wall"] = 1e3 * (time.perf_counter() - start)
    if on_gpu:
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The whole step is queued before the GPU starts on it, so that it never waits for the host.
        torch.cuda._sleep(int((2 * times["host"] + 1) * CYCLES_PER_MS))
        first.record()
        optimizer.step()
        last.record()
        finish()
        times["GPU"] = first.elapsed_time(last)
    return times


def compare(results: report.Report, title: str, shapes: Shapes, rounds: int) -> None:
    on_gpu = not results.tiny
    device = "cuda" if on_gpu else "cpu"
    weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    count = sum(weight.numel() for weight in weights)
    optimizers: dict[str, torch.optim.Optimizer] = {
        FUSED: torch.optim.AdamW(weights, fused=True),
        OURS: fp8comm.optim.AdamW(weights),
    }
    sizes = {name: state_bytes(each, on_gpu) / count for name, each in optimizers.items()}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in optimizers}
    for _ in range(rounds):
        for name, optimizer in optimizers.items():
            samples[name].append(milliseconds(optimizer, on_gpu))
    if not weights[0].isfinite().all():
        raise FloatingPointError("a weight is not finite")

    kinds = list(samples[OURS][0])
    medians = {
        name: {kind: statistics.median(times[kind] for times in taken) for kind in kinds}
        for name, taken in samples.items()
    }
    results.figures[title] = {"parameters": count, "state_bytes": sizes, "ms": samples}
    results.say(f"\n{title}: {len(shapes)} fp32 tensors, {count:,} parameters; medians of {rounds}")
    results.say(" " * 16 + "".join(f"{k + ' (ms)':>12}" for k in kinds) + "  state bytes each")
    for name, row in medians.items():
        results.say(
            f"{name:<16}" + "".join(f"{row[k]:>12.3f}" for k in kinds) + f"{sizes[name]:>18.3f}"
        )
    for kind in kinds[1:]:
        ratio = medians[OURS][kind] / medians[FUSED][kind]
        results.judge(f"{title}: {kind} time / torch's", ratio, "<=", 1)
    if title == LLAMA:
        results.judge(f"{title}: bytes of state a parameter", sizes[OURS], "<=", 5.1)


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    cases, rounds = (TINY, 2) if arguments.tiny else (FULL, 21)
    results = report.Report(arguments.output, arguments.tiny)
    results.figures["device"] = "CPU" if arguments.tiny else torch.cuda.get_device_name()
    results.say(f"{results.figures['device']}; PyTorch {torch.__version__}")
    for title, shapes in cases.items():
        with results.attempt(title):
            compare(results, title, shapes, rounds)
    sys.exit(results.close())


if __name__ == "__main__":
    main()
