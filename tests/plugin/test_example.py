import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

import checkpoints
import fp8comm
import gather_checkpoint
from pool import LOOPBACK
from samples import noise

WEIGHTS = {"odd": noise(67, 300, dtype=torch.float32), "bias": noise(300), "even": noise(64, 512)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The example under torchrun on each device, side by side."""
    checkpoint = tmp_path_factory.mktemp("example") / "model.safetensors"
    save_file(WEIGHTS, checkpoint)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", gather_checkpoint.__file__]
    processes = {
        device: subprocess.Popen(
            [*command, checkpoint, f"--device={device}", "--repeats=1"],
            env=os.environ | LOOPBACK,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for device in (["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    }
    yield processes
    for process in processes.values():
        # Unlike a kill, this lets torchrun end its ranks.
        process.terminate()
        process.wait(60)


def test_under_torchrun(device, runs):
    output, _ = runs[device].communicate(timeout=120)
    assert runs[device].returncode == 0, output
    bf16, fp8 = (
        [float(cell.replace(",", "")) for cell in re.search(row, output, re.MULTILINE)[1].split()]
        for row in (r"^bf16 +(.*)", r"^fp8 block +(.*)")
    )
    elements = 67 * 300 + 64 * 512
    assert f" {elements:,} " in output
    assert ("Wire-bound" in output) == (device == "cuda" and torch.cuda.device_count() < 2)
    assert bf16[0] == 2 * elements
    assert 0.5 < fp8[0] / bf16[0] < 0.53
    assert min(bf16[1], fp8[1]) > 0
    assert 0 < bf16[2] < 0.003
    assert 0.01 < fp8[2] < 0.03


@pytest.mark.ranks(4)
def test_one_wrong_element_is_found(group):
    gather = fp8comm.all_gather

    def faulty(*arguments, **keywords):
        result = gather(*arguments, **keywords)
        result[0, 0] += 1
        return result

    sound = gather_checkpoint.load(WEIGHTS.items(), "tile", torch.device("cpu"))
    with mock.patch.object(fp8comm, "all_gather", faulty):
        unsound = gather_checkpoint.load(WEIGHTS.items(), "tile", torch.device("cpu"))
    assert (sound.wrong, unsound.wrong) == (0, 2)


def test_synthetic_weights_are_the_same_on_every_rank():
    (_, first), (_, again) = next(checkpoints.synthetic()), next(checkpoints.synthetic())
    assert torch.equal(first, again)
    assert first.std() > 0


def test_a_model_in_several_files(tmp_path):
    index = {"weight_map": {name: f"{name}.safetensors" for name in WEIGHTS}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, weight in WEIGHTS.items():
        save_file({name: weight}, tmp_path / f"{name}.safetensors")

    def download(model, name):
        if model != "owner/model" or not (tmp_path / name).exists():
            raise EntryNotFoundError(f"no {name}")
        return str(tmp_path / name)

    with mock.patch("huggingface_hub.hf_hub_download", download):
        read = dict(checkpoints.read(checkpoints.locate("owner/model")))
        with pytest.raises(checkpoints.CheckpointError, match="owner/other is not a file, and"):
            checkpoints.locate("owner/other")
    torch.testing.assert_close(read, WEIGHTS, rtol=0, atol=0)


def test_bad_checkpoints(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(checkpoints.CheckpointError, match=r"model\.safetensors is not a file"):
        checkpoints.locate(str(path))
    path.write_text("no tensors here")
    with pytest.raises(checkpoints.CheckpointError, match="cannot be read as safetensors"):
        list(checkpoints.read([str(path)]))
    with pytest.raises(checkpoints.CheckpointError, match="has no matrix"):
        gather_checkpoint.load([("bias", torch.ones(8))], "block", torch.device("cpu"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "checkpoint --synthetic is required"),
        (["model", "--synthetic"], "not allowed with"),
        (["--synthetic", "--recipe", "fp4"], "invalid choice: 'fp4'"),
        (["--synthetic", "--repeats", "0"], "--repeats is 0"),
        (["--synthetic"], "run it with torchrun"),
    ],
)
def test_bad_flags(words, message, capsys):
    with pytest.raises(SystemExit):
        gather_checkpoint.parse(words)
    assert message in capsys.readouterr().err
