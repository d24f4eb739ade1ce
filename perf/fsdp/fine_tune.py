"""Fine-tunes SmolLM2-135M briefly, in bf16 and under enable, and scores the weights that it saves.

Training sees rounded weights, but a checkpoint holds the masters, which may have learnt to make up
for the rounding. Run it under torchrun, on 2 ranks of the CPU. It downloads the model from
huggingface.co.
"""

from dataclasses import asdict, dataclass
from datetime import timedelta
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh

import corpus
import curves
import launch
import pretrained
import report
import training
from contenders import BARE, NARROW, STOCK, Contender

SOURCE = "HuggingFaceTB/SmolLM2-135M"
MOST_ABOVE = {BARE: curves.MOST_ABOVE["auto"], NARROW: curves.MOST_ABOVE["fp6+fp4"]}
# They tell which of NARROW's two recipes costs what.
HALVES = (
    Contender("fp8comm fp6", "fp6", grads="auto"),
    Contender("fp8comm fp4", "auto", grads="fp4"),
)


@dataclass(frozen=True)
class Plan:
    steps: int
    # A rank takes one row in a step.
    length: int
    held_out_rows: int
    rate: float = 1e-4


FULL, TINY = Plan(steps=40, length=64, held_out_rows=64), Plan(steps=1, length=8, held_out_rows=1)


def text(plan: Plan, mesh: DeviceMesh) -> tuple[corpus.Corpus, torch.Tensor]:
    """With this rank's held-out rows, which are spread over all of it."""
    tokens = pretrained.tokenize(SOURCE, corpus.python_documentation())
    data = corpus.Corpus(tokens, plan.length, batch=1, ranks=mesh.size())
    rows = data.held_out(mesh.get_local_rank())[:, 0]
    return data, rows[:: len(rows) // plan.held_out_rows][: plan.held_out_rows]


def tuned(
    contender: Contender, plan: Plan, data: corpus.Corpus, mesh: DeviceMesh
) -> pretrained.Pretrained:
    """A new, unsharded model with the state of the one that was trained."""
    model = pretrained.Pretrained(SOURCE, plan.length)
    contender.shard(model, model.blocks, mesh)
    trainer = training.Trainer(model, mesh, plan.rate, plan.steps)
    for batch in islice(data.training(mesh.get_local_rank(), seed=0), plan.steps):
        trainer.step(batch)
    saved = pretrained.Pretrained(SOURCE, plan.length)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    saved.load_state_dict(state)
    return saved


@torch.no_grad()
def score(model: pretrained.Pretrained, rows: torch.Tensor) -> curves.Curve:
    """The loss of each of every rank's rows, computed in fp32."""
    model.eval()
    own = torch.stack([F.cross_entropy(model(row[None, :-1])[0], row[1:]) for row in rows])
    everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, own)
    return torch.cat(everyones).numpy()


def main() -> None:
    arguments = report.parse(report.flags(__doc__, tiny="with one step"), needs_gpu=False)
    plan = TINY if arguments.tiny else FULL
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", timeout=timedelta(minutes=20))
    mesh = training.world_mesh("cpu")
    data, rows = text(plan, mesh)

    results = report.Report(arguments.output, arguments.tiny, dist.get_rank())
    results.say(f"{SOURCE} on Python's documentation, {mesh.size()} ranks: {plan}")
    losses = {"before": score(pretrained.Pretrained(SOURCE, plan.length), rows)}
    for contender in (STOCK, *MOST_ABOVE, *HALVES):
        losses[contender.name] = score(tuned(contender, plan, data, mesh), rows)
        results.say(f"{contender.name} has finished.")
    results.figures |= {"plan": asdict(plan), "losses": {k: v.tolist() for k, v in losses.items()}}
    results.say("Held-out loss of the saved weights, and how far it is above bf16's:")
    for name, each in losses.items():
        above, error = curves.excess(each, losses[STOCK.name])
        results.say(f"{name:<24}{each.mean():>8.4f}{above:>+9.3f}% +- {error:.3f}")
    for contender, most in MOST_ABOVE.items():
        above, _ = curves.excess(losses[contender.name], losses[STOCK.name])
        results.judge(f"{contender.name}: % above bf16", above, "<=", most)
    launch.end(results.close())


if __name__ == "__main__":
    main()
