"""frameworks.py FOLDER CASE...: one rank of a training program that never names fp8comm.

Each case trains a tiny model with a released framework, and saves a checkpoint halfway. A new model
and trainer then resume from it. Results go to FOLDER/CASE/unbroken and FOLDER/CASE/resumed.
"""

import contextlib
import os
import socket
import stat
import struct
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import placement

STEPS, BATCH = 8, 2
# An odd count of scale groups, which two ranks cannot share evenly.
WORDS, WIDTH = 67, 128


def received_bytes():
    """By the kernel's count, on all of this process's TCP connections."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Some are closed by now, and some sockets are of another kind.
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += struct.unpack_from("Q", info, 128)[0]  # tcpi_bytes_received
    return total


class Record:
    def __init__(self):
        self.losses, self.bytes = [], []

    def begin_step(self):
        self.bytes.append(-received_bytes())

    def end_step(self):
        self.bytes[-1] += received_bytes()


def sentences(count):
    """Each word is followed by the next, which is quick to learn."""
    starts = torch.randint(WORDS, (count, 1), generator=torch.Generator().manual_seed(0))
    return (starts + torch.arange(16)) % WORDS


def trainer(folder, checkpoints, record, lora=False, fsdp=False, on_gpu=False):
    """fsdp: transformers shards the model. on_gpu: accelerate does."""
    import transformers

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            record.begin_step()

        def on_step_end(self, *_, **__):
            record.end_step()

        def on_log(self, *_, logs, **__):
            record.losses += [logs["loss"]] if "loss" in logs else []

    place = {"fsdp": True} if on_gpu else {"use_cpu": True, "ddp_backend": "gloo"}
    arguments = transformers.TrainingArguments(
        folder,
        **place,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        learning_rate=3e-3,
        logging_steps=1,
        save_steps=STEPS // 2,
        # transformers cannot resume a model that it has sharded itself.
        save_strategy="no" if fsdp else "steps",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    if fsdp:
        from transformers.distributed import DistributedConfig

        model.save_pretrained(folder / "initial")
        torch.distributed.barrier()
        sharding = DistributedConfig(fsdp_size=2)
        model = type(model).from_pretrained(folder / "initial", distributed_config=sharding)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    data = [{"input_ids": words, "labels": words} for words in sentences(2 * STEPS * BATCH)]
    job = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Recorder()])
    job.train(checkpoints and str(checkpoints / f"checkpoint-{STEPS // 2}"))
    return model


def lightning(folder, checkpoints, record, fsdp=False):
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)]
            self.net = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))

        def configure_model(self):
            for module in (*self.net[1:-1], self.net) if fsdp else ():
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=3e-3)

        def validation_step(self, words):
            return nn.functional.cross_entropy(self.net(words[:, :-1]).mT, words[:, 1:])

        def training_step(self, words):
            record.losses.append((loss := self.validation_step(words)).item())
            return loss

        def on_train_batch_start(self, *_):
            record.begin_step()

        def on_train_batch_end(self, *_):
            record.end_step()

    torch.manual_seed(0)
    model, sharding = Model(), {"data_parallel_size": 2, "tensor_parallel_size": 1}
    job = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=pl.strategies.ModelParallelStrategy(**sharding) if fsdp else "ddp",
        max_epochs=2,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(sentences(STEPS * BATCH), BATCH)
    job.fit(model, loader, loader, ckpt_path=checkpoints and checkpoints / "epoch=0.ckpt")
    return model


def titan(folder, checkpoints, record, name):
    from torchtitan.config import ConfigManager
    from torchtitan.train import Trainer

    import titan_inputs

    class Recorder(Trainer):
        def forward_backward_step(self, **batch):
            record.losses.append((loss := super().forward_backward_step(**batch)).item())
            return loss

        def train_step(self, batches):
            record.begin_step()
            super().train_step(batches)
            record.end_step()

    flags = [
        *titan_inputs.write(folder / f"inputs-{os.environ['RANK']}"),
        f"--job.dump_folder={folder}",
        f"--model.name={name}",
        "--model.flavor=debugmodel",
        f"--training.steps={STEPS}",
        f"--training.local_batch_size={BATCH}",
        "--training.seq_len=64",
        "--lr_scheduler.warmup_steps=2",
        "--debug.seed=0",
        "--debug.deterministic",
        "--checkpoint.enable",
        f"--checkpoint.interval={STEPS // 2}",
    ]
    if checkpoints:
        halfway = checkpoints / "checkpoint" / f"step-{STEPS // 2}"
        flags.append(f"--checkpoint.initial_load_path={halfway}")
        flags.append("--checkpoint.no_initial_load_model_only")
    with contextlib.closing(Recorder(ConfigManager().parse_args(flags))) as job:
        job.train()
    return job.model_parts[0]


ON_CPU = {
    "trainer-ddp": trainer,
    "trainer-ddp-lora": partial(trainer, lora=True),
    "trainer-fsdp2": partial(trainer, fsdp=True),
    "trainer-fsdp2-lora": partial(trainer, fsdp=True, lora=True),
    "lightning-ddp": lightning,
    "lightning-fsdp2": partial(lightning, fsdp=True),
}
ON_GPU = {
    "trainer-accelerate": partial(trainer, on_gpu=True),
    "trainer-accelerate-lora": partial(trainer, on_gpu=True, lora=True),
    "torchtitan-llama": partial(titan, name="llama3"),
    "torchtitan-experts": partial(titan, name="llama4"),
}
CASES = ON_CPU | ON_GPU
# transformers cannot resume a model that it shards itself.
RESUMABLE = [case for case in CASES if not case.startswith("trainer-fsdp2")]


def train(case, folder, checkpoints=None):
    record = Record()
    weights = CASES[case](folder, checkpoints, record).state_dict().values()
    local = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(vars(record) | {"weights": local}, folder / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.barrier()


def main(folder, *cases):
    if any(case in ON_GPU for case in cases):
        gpu = placement.take_gpu(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        # The frameworks take it for the number of their GPU, which the ranks may share.
        os.environ["LOCAL_RANK"] = str(gpu.index)
    for case in cases:
        unbroken = Path(folder, case, "unbroken")
        train(case, unbroken)
        if case in RESUMABLE:
            train(case, Path(folder, case, "resumed"), unbroken)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
