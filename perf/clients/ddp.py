"""Time of a DDP step that the wire bounds, beside PyTorch's bf16 hook. Run it under torchrun."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import fp8comm
import launch
import llama
import placement
import report
from step import TINY, WIDE, parameters

BF16, OURS = "bf16_compress_hook", "fp8comm"
CONTENDERS: dict[str, Callable[[DistributedDataParallel], None]] = {
    BF16: lambda model: model.register_comm_hook(None, bf16_compress_hook),
    OURS: fp8comm.ddp.enable,
}
# DDP's default, and about a block of the model.
BUCKETS_MIB = (25, 200)
# DDP makes its final buckets at the start of the second.
WARM_UP_STEPS = 2


class Job:
    """fp32 weights under bf16 autocast with fused AdamW, on random tokens."""

    def __init__(
        self, name: str, shape: llama.Shape, tokens: int, bucket_mib: int, device: torch.device
    ) -> None:
        torch.manual_seed(0)
        with device:
            module = llama.Llama(shape, tokens)
            batches = torch.randint(shape.vocabulary, (dist.get_world_size(), 1, tokens + 1))
        self.batch = batches[dist.get_rank()]
        # The seed has made the ranks' weights equal, and the buffers are constant.
        self.model = DistributedDataParallel(
            module,
            init_sync=False,
            broadcast_buffers=False,
            bucket_cap_mb=bucket_mib,
            gradient_as_bucket_view=True,
        )
        CONTENDERS[name](self.model)
        self.optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
        for _ in range(WARM_UP_STEPS):
            self.step()

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self.batch.device.type, torch.bfloat16):
            logits = self.model(self.batch[:, :-1])
        self.loss = F.cross_entropy(logits.flatten(0, 1).float(), self.batch[:, 1:].flatten())
        self.loss.backward()
        self.optimizer.step()


def compare(
    results: report.Report, jobs: dict[str, Job], bucket_mib: int, rounds: int, device_type: str
) -> None:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            times[name].append(1e3 * placement.seconds(job.step, device_type))
    losses = {name: job.loss.item() for name, job in jobs.items()}
    results.figures[f"bucket_cap_mb={bucket_mib}"] = {"step_ms": times, "last_loss": losses}
    medians = results.step_times(f"bucket_cap_mb={bucket_mib}", times, losses)
    if not torch.tensor(placement.over_ranks(sum(losses.values()))).isfinite():
        raise FloatingPointError("a loss is not finite")
    speed_up = medians[BF16] / medians[OURS]
    results.judge(f"speed-up over {BF16}, bucket_cap_mb={bucket_mib}", speed_up, ">=", 1.6)


def main() -> None:
    arguments = report.parse(report.flags(__doc__))
    shape, tokens, rounds = (TINY, 32, 2) if arguments.tiny else (WIDE, 512, 7)
    device, results = launch.start(arguments)

    ranks, count = dist.get_world_size(), parameters(shape)
    results.figures |= {"shape": vars(shape), "parameters": count, "tokens_a_rank": tokens}
    results.say(f"{count:,} fp32 parameters, bf16 autocast, gradient_as_bucket_view: {shape}")
    results.say(f"{ranks} ranks, {tokens} tokens each, {rounds} steps; PyTorch {torch.__version__}")
    for bucket_mib in BUCKETS_MIB:
        with results.attempt(f"bucket_cap_mb={bucket_mib}"):
            jobs = {name: Job(name, shape, tokens, bucket_mib, device) for name in CONTENDERS}
            compare(results, jobs, bucket_mib, rounds, device.type)
    launch.end(results.close())


if __name__ == "__main__":
    main()
