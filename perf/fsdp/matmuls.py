"""Forward and backward with keep_fp8: a Llama-3-8B block as rank 0 of 8, and its parts."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8comm
import llama
import report
import training
from fp8comm import _C
from fp8comm._compat.dtensor import local_of
from unshard import LLAMA_3_8B, RANKS, TINY, copy_rate

ROWS = {
    "stock": "stock bf16",
    "keep": "fp8comm keep_fp8",
    "keep-compiled": "fp8comm keep_fp8, compiled",
    "stock-compiled": "stock bf16, compiled",
    "rowwise": "torchao rowwise, compiled",
    "tensorwise": "torchao tensorwise, compiled",
}
PARTS = ("casts", "errors")
POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
BURST = 5
MIB = 1 << 20


def timed(call: Callable[[], object], count: int, device: str) -> tuple[float, float]:
    """The milliseconds of one of `count` calls in a row: until it is done, and on the host."""
    finish = torch.get_device_module(device).synchronize
    finish()
    start = time.perf_counter()
    for _ in range(count):
        call()
    queued = time.perf_counter()
    finish()
    return 1e3 * (time.perf_counter() - start) / count, 1e3 * (queued - start) / count


class Job:
    """One row's block. It is gathered for both passes, and PyTorch reduces its gradients."""

    def __init__(self, row: str, shape: llama.Shape, tokens: int, mesh: DeviceMesh) -> None:
        torch.manual_seed(0)
        with torch.device(mesh.device_type):
            block = llama.Block(shape, tokens)
            self.x, self.gradient = torch.randn(2, 1, tokens, shape.width).bfloat16()
        if row in ("rowwise", "tensorwise"):
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training

            config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
            if row == "rowwise":
                config = Float8LinearConfig.from_recipe_name(row)
            convert_to_float8_training(block, config=config)
        if row not in ("stock", "keep"):
            vars(block)["forward"] = torch.compile(block.forward, dynamic=False)
        fully_shard(block, mesh=mesh, mp_policy=POLICY, reshard_after_forward=True)
        if row.startswith("keep"):
            fp8comm.fsdp.enable(block, grads=None, keep_fp8=True)
        self.block = block
        self.step()
        if row == "tensorwise":
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            # Once, and outside the timing, though a trainer calls it after each update.
            precompute_float8_dynamic_scale_for_fsdp(block)
        self.step()

    def step(self) -> None:
        self.block(self.x.detach().requires_grad_()).backward(self.gradient)
        self.block.zero_grad()

    def peak_mib(self) -> float:
        """Its shards, its input and its output's gradient, and all that a step allocates."""
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - 2 * self.x.nbytes
        others -= sum(p.numel() * p.element_size() for p in self.block.parameters()) // RANKS
        self.step()
        return float(torch.cuda.max_memory_allocated() - others) / MIB


def compare_steps(
    results: report.Report, rows: list[str], shape: llama.Shape, tokens: int, mesh: DeviceMesh
) -> None:
    jobs, device = {}, mesh.device_type
    for row in rows:
        with results.attempt(f"{ROWS[row]}, {tokens} tokens"):
            jobs[row] = Job(row, shape, tokens, mesh)
    samples: dict[str, list[tuple[float, float]]] = {row: [] for row in jobs}
    # In turns, since the GPU slows down as it heats up. One step alone cannot fill its queue.
    for _ in range(1 if results.tiny else 9):
        for row, job in jobs.items():
            samples[row].append((timed(job.step, BURST, device)[0], timed(job.step, 1, device)[1]))
    figures = results.figures[f"{tokens} tokens"] = {}
    results.say(f"\n{f'{tokens} tokens':<32}{'ms':>10}{'host ms':>10}{'peak MiB':>10}")
    for row, job in jobs.items():
        step, host = map(statistics.median, zip(*samples[row], strict=True))
        peak = 0 if results.tiny else job.peak_mib()
        figures[row] = {"ms": step, "host_ms": host, "peak_mib": peak}
        results.say(f"{ROWS[row]:<32}{step:>10.2f}{host:>10.2f}{peak:>10.0f}")

    targets = {(8192, "stock"): 1.2, (8192, "rowwise"): 1.15, (2048, "stock"): 1}
    for (count, other), target in targets.items():
        if count == tokens and {"keep", other} <= figures.keys():
            speed_up = figures[other]["ms"] / figures["keep"]["ms"]
            results.judge(f"speed-up over {ROWS[other]}, {tokens} tokens", speed_up, ">=", target)
    if tokens == 8192 and {"keep", "stock"} <= figures.keys() and not results.tiny:
        share = figures["keep"]["peak_mib"] / figures["stock"]["peak_mib"]
        results.judge("peak memory over stock's", share, "<=", 0.85)


def time_casts(results: report.Report, shape: llama.Shape, tokens: int, device: str) -> None:
    """Each beside a copy that moves as many bytes."""

    def judge(name: str, call: Callable[[], Sequence[torch.Tensor]], read: int) -> None:
        moved = read + sum(output.nbytes for output in call())
        count = 1 if results.tiny else 50
        rate = moved / (1e3 * statistics.median(timed(call, count, device)[0] for _ in range(5)))
        results.judge(
            f"share of the copy rate: {name}", rate / copy_rate(device, moved // 2), ">=", 0.85
        )

    def of_gradient(x: torch.Tensor) -> Sequence[torch.Tensor]:
        return [part for operand in _C.cast_two_ways(x, True, True) for part in operand or ()]

    def of_input(x: torch.Tensor) -> Sequence[torch.Tensor]:
        """It also writes the fingerprints by which later layers share it."""
        return _C.SharedCast(x, True).parts

    results.say()
    for width in (shape.width, shape.hidden):
        x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
        judge(f"two-way cast, input {list(x.shape)}", partial(of_input, x), x.nbytes)
        judge(f"two-way cast, gradient {list(x.shape)}", partial(of_gradient, x), x.nbytes)
    for size in ((shape.hidden, shape.width), (shape.width, shape.hidden)):
        weight = fp8comm.quantize(torch.randn(size, device=device), "tile")
        transpose = partial(_C.transpose_tiles, weight.data, weight.scale)
        judge(f"transpose of {list(size)}", transpose, weight.data.nbytes + weight.scale.nbytes)


def compare_errors(results: report.Report, shape: llama.Shape, tokens: int, device: str) -> None:
    """Of one layer's three matmuls, from those in fp32 on the same bf16 values."""
    torch.manual_seed(0)
    with torch.device(device):
        x, gradient = (
            (torch.randn(tokens, width) * torch.randn(tokens, width).exp()).bfloat16()
            for width in (shape.width, shape.hidden)
        )
        weight = (0.02 * torch.randn(shape.hidden, shape.width)).bfloat16()
    exact = {
        "output": x.float() @ weight.float().t(),
        "input's gradient": gradient.float() @ weight.float(),
        "weight's gradient": gradient.float().t() @ x.float(),
    }

    def errors(convert: Callable[[nn.Linear], nn.Module]) -> list[float]:
        layer = nn.Linear(shape.width, shape.hidden, bias=False, device="meta")
        layer.weight = nn.Parameter(weight.clone())
        model, own = convert(layer), x.clone().requires_grad_()
        output = model(own)
        output.backward(gradient)
        gradients = [local_of(tensor.grad) for tensor in (own, *model.parameters())]
        pairs = zip((output.detach(), *gradients), exact.values(), strict=True)
        return [float((found - value).norm() / value.norm()) for found, value in pairs]

    def keep(layer: nn.Linear) -> nn.Module:
        # The fake group would give it copies of rank 0's shard.
        alone = cast(dist.ProcessGroup, dist.new_group([0]))
        fully_shard(layer, mesh=DeviceMesh.from_group(alone, device))
        fp8comm.fsdp.enable(layer, grads=None, keep_fp8=True)
        return layer

    found = results.figures["errors"] = {"keep_fp8": errors(keep)}
    if not results.tiny:
        from torchao.prototype.blockwise_fp8_training import kernels
        from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear

        # Tuning its casts takes minutes, and changes only their speed.
        for kernel in vars(kernels).values():
            if type(kernel).__name__ == "Autotuner":
                del kernel.configs[1:]
        found["torchao blockwise"] = errors(Float8BlockwiseLinear.from_float)
    results.say(f"\n{'relative L2 error':<32}" + "".join(f"{name:>20}" for name in exact))
    for name, values in found.items():
        results.say(f"{name:<32}" + "".join(f"{value:>20.6f}" for value in values))
    for name, ours, *theirs in zip(exact, *found.values(), strict=True):
        for other in theirs:
            results.judge(f"error of the {name} over torchao's", ours / other, "<=", 1)


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ROWS, *PARTS], help="what to measure")
    parser.add_argument("--tokens", nargs="+", type=int, help="the default is 8192 2048")
    arguments = report.parse(parser)
    tiny = arguments.tiny
    chosen = arguments.only or ["stock", "keep", *([] if tiny else list(ROWS)[2:]), *PARTS]
    shape, device = (TINY, "cpu") if tiny else (LLAMA_3_8B, "cuda")
    counts = arguments.tokens or ([32] if tiny else [8192, 2048])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh, results = training.world_mesh(device), report.Report(arguments.output, tiny)
    name = "CPU" if tiny else torch.cuda.get_device_name()
    results.figures |= {"device": name, "shape": vars(shape)}
    results.say(f"{name}, PyTorch {torch.__version__}: a block of {shape}")
    results.say(f"Rank 0 of {RANKS} in a fake group, fp32 shards, bf16 compute; medians.")
    if "casts" in chosen:
        with results.attempt("casts"):
            time_casts(results, shape, counts[0], device)
    for tokens in counts if (rows := [row for row in chosen if row in ROWS]) else ():
        compare_steps(results, rows, shape, tokens, mesh)
        results.save()
    if "errors" in chosen:
        with results.attempt("errors"):
            compare_errors(results, shape, counts[0], device)
    status = results.close()
    dist.destroy_process_group()
    raise SystemExit(status)


if __name__ == "__main__":
    main()
