"""framework_rank.py WORKLOAD PIPE FOLDER [--tiny]: one rank of framework_steps.py.

It never loads fp8comm. It makes a step whenever the pipe asks for one, and answers with its loss.
"""

import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import placement

TOKENS = 512
Job = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def torchtitan(device: torch.device, folder: Path, tiny: bool) -> Job:
    """Its Qwen3 of 0.6B parameters with its defaults: bf16 weights, and gradients in fp32."""
    from torchtitan.config import ConfigManager
    from torchtitan.train import Trainer

    import titan_inputs

    losses = []

    class Observed(Trainer):  # type: ignore[misc]
        def forward_backward_step(self, **batch: object) -> torch.Tensor:
            loss: torch.Tensor = super().forward_backward_step(**batch)
            # torchtitan divides by the tokens of all ranks.
            losses.append(loss.detach() * dist.get_world_size())
            return loss

    # torchtitan takes it for the number of its GPU.
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    flags = [
        *titan_inputs.write(folder),
        f"--job.dump_folder={folder}",
        "--model.name=qwen3",
        f"--model.flavor={'debugmodel' if tiny else '0.6B'}",
        "--training.local_batch_size=1",
        f"--training.seq_len={32 if tiny else TOKENS}",
        "--debug.seed=0",
    ]
    trainer = Observed(ConfigManager().parse_args(flags))
    batches = trainer.batch_generator(trainer.dataloader)

    def step() -> torch.Tensor:
        trainer.step += 1
        trainer.train_step(batches)
        return losses.pop()

    return trainer.model_parts[0], step


def transformers(device: torch.device, folder: Path, tiny: bool) -> Job:
    """Its Llama under fully_shard, with weights and gradients in bf16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    dist.init_process_group(placement.backend(device))
    width, depth, words, tokens = (128, 2, 256, 32) if tiny else (2048, 8, 32_000, TOKENS)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=depth,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model = LlamaForCausalLM(config)
        batch = torch.randint(words, (dist.get_world_size(), 1, tokens))[dist.get_rank()]
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(input_ids=batch, labels=batch).loss
        torch.autograd.backward(loss)
        optimizer.step()
        return loss

    return model, step


WORKLOADS = {"torchtitan": torchtitan, "transformers": transformers}


def main(workload: str, descriptor: str, folder: str, *flags: str) -> None:
    tiny, pipe = "--tiny" in flags, Connection(int(descriptor))
    device, meaning = placement.choose_device("cpu" if tiny else "cuda")
    model, step = WORKLOADS[workload](device, Path(folder), tiny)
    # The first step connects the ranks, and makes the optimizer's state.
    step()
    torch.get_device_module(device).synchronize()
    pipe.send((meaning, sum(parameter.numel() for parameter in model.parameters())))
    while pipe.recv():
        loss = step()
        torch.get_device_module(device).synchronize()
        pipe.send(loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
