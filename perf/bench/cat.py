"""fp8comm.cat beside torch.cat, as a Python caller sees them: host time included."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

import fp8comm

Cat = Callable[[list[torch.Tensor], int], torch.Tensor]


def median_seconds(cat: Cat, pieces: list[torch.Tensor], dim: int, repeats: int) -> float:
    """From the call until the result is complete."""
    finish = torch.cuda.synchronize if pieces[0].is_cuda else torch.cpu.synchronize
    seconds = []
    for _ in range(repeats):
        finish()
        start = time.perf_counter()
        cat(pieces, dim)
        finish()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, rows = ("cuda", 8191) if on_gpu else ("cpu", 511)
    torch.set_num_threads(1)

    def make(count: int, *shape: int) -> list[torch.Tensor]:
        return [
            torch.randint(256, shape, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
            for _ in range(count)
        ]

    large = make(4, rows, 4099)
    cases = [
        ("1,000 of 4,099 bytes", make(1000, 4099), 0, 201, 2),
        ("2 of 4,099 bytes", make(2, 4099), 0, 201, 0),
        (f"4 of [{rows}, 4099], dim 0", large, 0, 11, 0),
        (f"4 of [{rows}, 4099], dim 1", large, 1, 11, 0),
        ("the same, transposed", [piece.t() for piece in large], 1, 11, 0),
    ]
    print(f"{torch.cuda.get_device_name() if on_gpu else 'one core'}: e4m3, medians")
    print(f"{'pieces':<28}{'torch us':>11}{'fp8comm us':>12}{'speed-up':>10}{'target':>8}")
    for label, pieces, dim, repeats, target in cases:
        expected = torch.cat([piece.view(torch.uint8) for piece in pieces], dim)
        if not torch.equal(fp8comm.cat(pieces, dim).view(torch.uint8), expected):
            sys.exit(f"cat.py: the result for {label} is wrong")
        theirs = median_seconds(torch.cat, pieces, dim, repeats)
        ours = median_seconds(fp8comm.cat, pieces, dim, repeats)
        aim = f"{target}x" if on_gpu and target else "-"
        missed = "  missed" if on_gpu and theirs < target * ours else ""
        times = f"{theirs * 1e6:>11.1f}{ours * 1e6:>12.1f}"
        print(f"{label:<28}{times}{theirs / ours:>9.2f}x{aim:>8}{missed}")


if __name__ == "__main__":
    main()
