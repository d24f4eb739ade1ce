"""Time and peak memory of a training step that the wire bounds. Run it under torchrun."""

import gc
import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import launch
import llama
import placement
import report
import training
from contenders import BARE, NARROW, PRECOMPUTED, STOCK, Contender

WIDE = llama.Shape(width=2048, hidden=5632, heads=16, kv_heads=4, depth=8, vocabulary=32_000)
TINY = llama.Shape(width=128, hidden=256, heads=2, kv_heads=1, depth=2)
# So few that activations hardly grow with depth. Float8Linear needs a multiple of 16.
FEW_TOKENS = 16
CONTENDERS = (STOCK, PRECOMPUTED, BARE)
MIB = 1 << 20


class Job:
    """A contender's model, and its steps on random tokens."""

    def __init__(
        self,
        contender: Contender,
        shape: llama.Shape,
        tokens: int,
        mesh: DeviceMesh,
        layout: DeviceMesh | None = None,
    ) -> None:
        """layout: what the model is sharded over, if not `mesh`, which has all ranks in a line."""
        torch.manual_seed(0)
        with torch.device(mesh.device_type):
            model = llama.Llama(shape, tokens)
            self.batch = torch.randint(shape.vocabulary, (mesh.size(), 1, tokens + 1))[
                mesh.get_rank()
            ]
        contender.shard(model, model.blocks, layout or mesh)
        self.contender = contender
        self.trainer = training.Trainer(model, mesh, rate=1e-4, steps=100)
        self.step()

    def step(self) -> None:
        self.loss = self.trainer.step(self.batch)
        self.contender.after_update(self.trainer.model)


class Gauge:
    """The GPU memory that the fullest rank has taken since this was made, in MiB."""

    def __init__(self, device_type: str) -> None:
        self.on_gpu = device_type == "cuda"
        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize()
            # Otherwise the first contender would pay for them alone.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self.start = self._statistics()

    def _statistics(self) -> dict[str, int]:
        return torch.cuda.memory_stats() if self.on_gpu else {}

    def forget_peaks(self) -> None:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()

    def read(self, kind: str, moment: str) -> float:
        taken = self._statistics().get(f"{kind}_bytes.all.{moment}", 0)
        taken -= self.start.get(f"{kind}_bytes.all.current", 0)
        return placement.over_ranks(taken / MIB, dist.ReduceOp.MAX)


def memory(
    contender: Contender, shape: llama.Shape, tokens: int, mesh: DeviceMesh
) -> dict[str, float]:
    gauge = Gauge(mesh.device_type)
    job = Job(contender, shape, tokens, mesh)
    # Building the model left whole fp32 weights in the allocator's cache.
    torch.cuda.empty_cache()
    gauge.forget_peaks()
    job.step()
    figures = {kind: gauge.read(kind, "peak") for kind in ("allocated", "reserved")}
    # The gradients stay. Freed, they would leave room that hides unsharded weights.
    figures["resident"] = gauge.read("allocated", "current")
    gauge.forget_peaks()
    job.trainer.loss(job.batch[:, : FEW_TOKENS + 1]).backward()
    figures["above resident"] = gauge.read("allocated", "peak") - figures["resident"]
    return figures


def parameters(shape: llama.Shape) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in llama.Llama(shape, 1).parameters())


def take_turns(results: report.Report, jobs: dict[str, Job], rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each step, for the jobs that did not fail."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            if name not in results.failures:
                with results.attempt(name):
                    times[name].append(1e3 * placement.seconds(job.step, job.batch.device.type))
                    if not math.isfinite(placement.over_ranks(job.loss.item())):
                        raise FloatingPointError("the loss is not finite")
    return {name: taken for name, taken in times.items() if name not in results.failures}


def compare_times(
    results: report.Report,
    shape: llama.Shape,
    tokens: int,
    mesh: DeviceMesh,
    rounds: int,
    replicates: bool,
) -> None:
    jobs, layout = {}, None
    contenders: tuple[Contender, ...] = (*CONTENDERS, NARROW)
    targets = [(BARE, STOCK, 1.6), (BARE, PRECOMPUTED, 1.2), (NARROW, STOCK, 2.4)]
    if replicates:
        names = ("replicate", "shard")
        layout = init_device_mesh(mesh.device_type, (mesh.size(), 1), mesh_dim_names=names)
        contenders, targets = (STOCK, BARE), [(BARE, STOCK, 1.7)]
    for contender in contenders:
        with results.attempt(contender.name):
            jobs[contender.name] = Job(contender, shape, tokens, mesh, layout)
    times = results.figures["step_ms"] = take_turns(results, jobs, rounds)
    medians = results.step_times(f"of {rounds}", times)
    for ours, other, target in targets:
        if {other.name, ours.name} <= medians.keys():
            speed_up = medians[other.name] / medians[ours.name]
            results.judge(f"speed-up of {ours.name} over {other.name}", speed_up, ">=", target)


def compare_memory(
    results: report.Report, shape: llama.Shape, tokens: int, mesh: DeviceMesh, depths: int
) -> None:
    columns = ("allocated", "reserved", "resident", "above resident")
    results.say(f"\n{'peak GPU memory (MiB)':<32}" + "".join(f"{name:>16}" for name in columns))
    peaks: dict[str, dict[int, dict[str, float]]] = {c.name: {} for c in CONTENDERS}
    results.figures["memory_mib"] = peaks
    shallow, deep = shape.depth, 2 * shape.depth
    for depth in (shallow, deep)[:depths]:
        for contender in CONTENDERS:
            label = f"{contender.name}, {depth} blocks"
            with results.attempt(label):
                figures = memory(contender, replace(shape, depth=depth), tokens, mesh)
                peaks[contender.name][depth] = figures
                results.say(f"{label:<32}" + "".join(f"{figures[c]:>16.1f}" for c in columns))

    ours, stock = peaks[BARE.name], peaks[STOCK.name]
    for depth in sorted(ours.keys() & stock.keys()):
        for kind in ("allocated", "reserved"):
            excess = ours[depth][kind] - stock[depth][kind]
            results.judge(f"MiB {kind} beyond stock's, {depth} blocks", excess, "<=", 0)
    if len(ours) == 2:
        added = 2 * (parameters(replace(shape, depth=deep)) - parameters(shape)) / MIB
        growth = (ours[deep]["above resident"] - ours[shallow]["above resident"]) / added
        results.judge("growth above resident / the added blocks' bf16 bytes", growth, "<=", 0.05)


def main() -> None:
    parser = report.flags(__doc__)
    parser.add_argument(
        "--depths", type=int, choices=range(3), default=2, help="at how many to measure memory"
    )
    parser.add_argument(
        "--replicate", action="store_true", help="time HSDP with shards of one rank, and no memory"
    )
    arguments = report.parse(parser)
    shape, tokens, rounds = (TINY, 32, 2) if arguments.tiny else (WIDE, 512, 5)
    device, results = launch.start(arguments)
    mesh = training.world_mesh(device.type)

    count = parameters(shape)
    results.figures |= {"shape": vars(shape), "parameters": count, "tokens_a_rank": tokens}
    results.say(f"{count:,} parameters, a unit a block: {shape}")
    results.say(f"{mesh.size()} ranks, {tokens} tokens each; PyTorch {torch.__version__}, eager")
    compare_times(results, shape, tokens, mesh, rounds, arguments.replicate)
    results.save()
    if arguments.depths and not arguments.replicate:
        if arguments.tiny:
            results.say("\nOnly GPU memory is measured, so these are all 0.")
        compare_memory(results, shape, tokens, mesh, arguments.depths)
    launch.end(results.close())


if __name__ == "__main__":
    main()
