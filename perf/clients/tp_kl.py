"""How far PrepareFp8Input's rounding of activations moves the predictions of pretrained models.

One process on the CPU is enough, since a gather gives the same bits at any world size. It downloads
its models from huggingface.co.
"""

import sys
from collections.abc import Iterable
from contextlib import ExitStack

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import fp8comm
import pretrained
import pretrained_kl
import report
import training

RECIPES = {
    "block e2m5": fp8comm.Recipe("block", "e2m5"),
    "block e4m3": fp8comm.Recipe("block", "e4m3"),
    "block e5m2": fp8comm.Recipe("block", "e5m2"),
    "tensor e4m3": fp8comm.Recipe("tensor", "e4m3"),
}
MODELS = ("gpt2", "smollm2")


def norms_in(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Sequence parallelism gathers their outputs."""
    return {m for module in modules for m in module.modules() if type(m).__name__.endswith("Norm")}


@torch.no_grad()
def divergences(chosen: pretrained_kl.Model) -> dict[str, dict[str, float]]:
    """The mean KL in nats, by what is gathered and by recipe. Both sides compute in fp32."""
    model, predict = chosen.load(), chosen.task(chosen.source, training.world_mesh("cpu"))
    exact = predict(model).log_softmax(-1)

    def kl(norms: set[nn.Module], recipe: fp8comm.Recipe) -> float:
        with ExitStack() as hooks:
            for norm in norms:
                hook = norm.register_forward_hook(lambda _, __, x: fp8comm.all_gather(x, recipe))
                hooks.enter_context(hook)
            rounded = predict(model).log_softmax(-1)
        return float(F.kl_div(rounded, exact, reduction="batchmean", log_target=True))

    in_blocks = norms_in(pretrained.blocks_of(model))
    places = {"attention and MLP": in_blocks, "head": norms_in([model]) - in_blocks}
    return {
        place: {name: kl(norms, recipe) for name, recipe in RECIPES.items()}
        for place, norms in places.items()
    }


def main() -> None:
    arguments = report.parse(report.flags(__doc__, tiny="on GPT-2"), needs_gpu=False)
    transformers.logging.disable_progress_bar()
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    results = report.Report(arguments.output, arguments.tiny)
    results.say(f"{'KL, with rounded inputs of':<30}" + "".join(f"{name:>14}" for name in RECIPES))
    for name in MODELS[: 1 if arguments.tiny else None]:
        with results.attempt(name):
            found = results.figures[name] = divergences(pretrained_kl.MODELS[name])
            for place, kl in found.items():
                cells = "".join(f"{value:>14.4f}" for value in kl.values())
                results.say(f"{f'{name}: {place}':<30}{cells}")
    dist.destroy_process_group()
    sys.exit(results.close())


if __name__ == "__main__":
    main()
