"""How far FP8 weights move the predictions of pretrained models, and how many bytes they save.

Run it under torchrun, on 2 ranks of the CPU. It downloads its models from huggingface.co.
"""

import logging
import logging.handlers
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import matplotlib.cbook
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import corpus
import fp8comm
import launch
import pretrained
import report
import training

RECIPES = ("auto", *training.SCALINGS, "fp6")
# Tokens of a rank's passage. The encoders have fewer positions.
LENGTH, ENCODER_LENGTH = 768, 512
CROPS = 4
# One token in so many is hidden from an encoder, as in its training.
MASKED_EVERY = 7
MOST_KL, MOST_BYTES = 0.0015, 0.55
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}

# From a model to its logits on this rank's inputs, one row for each prediction.
Predict = Callable[[nn.Module], torch.Tensor]


def _tokens(source: str, length: int, mesh: DeviceMesh) -> torch.Tensor:
    """One passage, from this rank's part of the text."""
    text = corpus.python_documentation()
    start = len(text) // mesh.size() * mesh.get_local_rank()
    passage = " ".join(text[start : start + 30 * length].split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return torch.tensor(tokenizer([passage], truncation=True, max_length=length).input_ids)


def next_tokens(source: str, mesh: DeviceMesh) -> Predict:
    tokens = _tokens(source, LENGTH, mesh)
    return lambda model: model(input_ids=tokens, use_cache=False).logits.flatten(0, 1)


def masked_tokens(source: str, mesh: DeviceMesh) -> Predict:
    tokens, hidden = _tokens(source, ENCODER_LENGTH, mesh), slice(3, -1, MASKED_EVERY)
    tokens[:, hidden] = transformers.AutoTokenizer.from_pretrained(source).mask_token_id
    return lambda model: model(input_ids=tokens).logits[:, hidden].flatten(0, 1)


def copied_tokens(source: str, mesh: DeviceMesh) -> Predict:
    """The decoder follows the encoder's own text."""
    tokens = _tokens(source, ENCODER_LENGTH, mesh)
    return lambda model: model(tokens, labels=tokens, use_cache=False).logits.flatten(0, 1)


def classes(source: str, mesh: DeviceMesh) -> Predict:
    """Of random crops of the US Navy's portrait of Grace Hopper, which comes with matplotlib."""
    photo = Image.open(str(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    generator = torch.Generator().manual_seed(mesh.get_local_rank())
    corners = torch.randint(256, (CROPS, 2), generator=generator).tolist()
    crops = [photo.crop((x, y, x + 224, y + 224)) for x, y in corners]
    values = torch.tensor([list(crop.tobytes()) for crop in crops]).view(CROPS, 224, 224, 3)
    # ViT takes each channel from -1 to 1.
    pixels = values.permute(0, 3, 1, 2) / 127.5 - 1
    return lambda model: model(pixel_values=pixels).logits


@dataclass(frozen=True)
class Model:
    source: str
    auto_class: str
    task: Callable[[str, DeviceMesh], Predict]

    def load(self) -> nn.Module:
        loader = getattr(transformers, self.auto_class)
        model: nn.Module = loader.from_pretrained(self.source, dtype=torch.float32)
        return model.eval()


CAUSAL = "AutoModelForCausalLM"
MODELS = {
    "gpt2": Model("openai-community/gpt2", CAUSAL, next_tokens),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M", CAUSAL, next_tokens),
    "bert": Model("google-bert/bert-base-uncased", "AutoModelForMaskedLM", masked_tokens),
    "t5": Model("google-t5/t5-small", "AutoModelForSeq2SeqLM", copied_tokens),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification", classes),
    "granite-moe": Model("ibm-granite/granite-3.1-1b-a400m-instruct", CAUSAL, next_tokens),
}


class Divergence(NamedTuple):
    """KL from the unsharded model, in nats, as the mean of the ranks."""

    mean: float
    # Of the first prediction alone. In a causal model, that position is the attention sink.
    first: float


def divergences(chosen: Model, recipes: Iterable[str], mesh: DeviceMesh) -> dict[str, Divergence]:
    """Both sides compute in fp32."""
    model, predict = chosen.load(), chosen.task(chosen.source, mesh)
    with torch.no_grad():
        exact = predict(model).log_softmax(-1)
    for unit in (*pretrained.blocks_of(model), model):
        fully_shard(unit, mesh=mesh)
    found = {}
    for recipe in recipes:
        fp8comm.fsdp.enable(model, weights=recipe)
        with torch.no_grad():
            rounded = predict(model).log_softmax(-1)
        each = F.kl_div(rounded, exact, reduction="none", log_target=True).sum(-1)
        totals = torch.stack([each.mean(), each[0]])
        dist.all_reduce(totals, group=mesh.get_group())
        found[recipe] = Divergence(*(totals / mesh.size()).tolist())
    return found


def shares_of_bytes(auto_class: str, config: Any, mesh: DeviceMesh) -> dict[str, float]:  # noqa: ANN401
    """Of a step in bf16, as enable logs them on rank 0. The model needs no memory for that."""
    with torch.device("meta"):
        model = getattr(transformers, auto_class).from_config(config, dtype=torch.float32)
    training.shard(model, pretrained.blocks_of(model), mesh)
    handler = logging.handlers.BufferingHandler(len(RECIPES) + 1)
    logger = logging.getLogger("fp8comm")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    for recipe in RECIPES:
        fp8comm.fsdp.enable(model, weights=recipe, grads=recipe)
    shares = {}
    for name, record in zip(RECIPES, handler.buffer, strict=False):
        [figures] = re.findall(r"sends ([\d,]+) bytes a step in place of ([\d,]+)", record.msg)
        sent, stock = (int(figure.replace(",", "")) for figure in figures)
        shares[name] = sent / stock
    return shares


def main() -> None:
    arguments = report.parse(report.flags(__doc__, tiny="on GPT-2"), needs_gpu=False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", timeout=timedelta(minutes=20))
    mesh = training.world_mesh("cpu")
    results = report.Report(arguments.output, arguments.tiny, dist.get_rank())
    results.figures |= {"ranks": mesh.size(), "kl": {}, "bytes": {}}
    results.say(f"{'KL, and bytes saved':<20}" + "".join(f"{recipe:>16}" for recipe in RECIPES))

    config = transformers.LlamaConfig(**LLAMA_3_8B)
    llama = results.figures["bytes"]["llama-3-8b"] = shares_of_bytes(CAUSAL, config, mesh)
    results.say(f"{'llama-3-8b':<20}" + "".join(f"{1 - share:>16.1%}" for share in llama.values()))
    for name, model in list(MODELS.items())[: 1 if arguments.tiny else None]:
        with results.attempt(name):
            config = transformers.AutoConfig.from_pretrained(model.source)
            shares = results.figures["bytes"][name] = shares_of_bytes(
                model.auto_class, config, mesh
            )
            kl = results.figures["kl"][name] = divergences(model, RECIPES, mesh)
            cells = (
                f"{kl[recipe].mean:>9.4f}{1 - share:>7.1%}" for recipe, share in shares.items()
            )
            results.say(f"{name:<20}" + "".join(cells))
            if model.auto_class == CAUSAL:
                firsts = "".join(f"{each.first:>9.4f}{'':7}" for each in kl.values())
                results.say(f"{'  first position':<20}{firsts}")

    for name, kl in results.figures["kl"].items():
        results.judge(f"KL of the bare call, {name}", kl["auto"].mean, "<=", MOST_KL)
    if llama:
        results.judge("bytes of a step of Llama-3-8B / bf16's", llama["auto"], "<=", MOST_BYTES)
    launch.end(results.close())


if __name__ == "__main__":
    main()
