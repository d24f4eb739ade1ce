import contextlib
import io
import math
import os
import re
import socket
from unittest import mock

import pytest
import torch

import corpus
import llama
import pacing
import placement
import pretrained
import train_fsdp
from fp8comm import _built

TEXT = "".join(f"Line {number} of the café's menu.\n" for number in range(25))


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return str(path)


@pytest.fixture
def model_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=392, n_positions=16, n_embd=128, n_layer=1, n_head=2
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def check_training(group, device, share_of_bytes, *words):
    with mock.patch.dict(os.environ, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4"):
        arguments = train_fsdp.parse([*words, "--steps=2", "--batch=1", "--length=16", "--lr=4e-3"])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert train_fsdp.compare(arguments, torch.device(device), "")
    if group.rank() != 0:
        return

    def row(name):
        cells = re.search(f"^{name} +(.*)", printed.getvalue(), re.MULTILINE)[1].split()
        return [float(cell.replace(",", "")) for cell in cells]

    first, final, sent = (
        row("first held-out loss"),
        row("last held-out loss"),
        row("rank 0's bytes a step"),
    )
    assert first[0] == pytest.approx(math.log(256), rel=0.1)
    assert final[0] < first[0] - 0.3
    # Any one pair may agree in all its printed digits.
    losses = first, row("loss at step 1"), row("loss at step 2"), final
    assert any(fp8 != bf16 for bf16, fp8 in losses)
    assert first[1] == pytest.approx(first[0], rel=0.01)
    assert final[1] == pytest.approx(final[0], rel=0.01)
    assert sent[1] / sent[0] == pytest.approx(share_of_bytes, abs=0.02)
    assert min(row(r"median step \(ms\)")) > 0


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("flags", "weight_bits", "grad_bits"),
    [
        ([], 8.25, 8.25),
        (["--slow-link"], 8.25, 8.25),
        (["--recipe=fp6", "--grads=fp4"], 6.25, 4.25),
    ],
)
def test_the_built_in_model(group, device, text_file, flags, weight_bits, grad_bits):
    shape = llama.Shape(128, 128, heads=2, kv_heads=1, depth=1)
    with mock.patch.object(llama, "of_width", return_value=shape):
        # The embedding and the head are gathered once and wide. A block is gathered twice.
        words, block = 2 * 256 * 128, 6 * 128**2
        bits = 16 * words + 2 * block * weight_bits + 3 * (words + block) * grad_bits
        share = bits / 16 / (4 * words + 5 * block)
        check_training(group, device, share, "--text", text_file, *flags)


@pytest.mark.ranks(4)
def test_a_model_in_a_folder(group, device, text_file, model_folder):
    # A reduction of 4 ranks counts as three gathers. The output matrix is gathered once, and wide.
    head, block = 392 * 128, 12 * 128**2
    share = (head + (3 * head + 5 * block) * 132 / 256) / (4 * head + 5 * block)
    check_training(group, device, share, "--text", text_file, "--model", model_folder)


def test_pacing_holds_for_its_block_and_leaves_sockets_as_they_were():
    def rate():
        return connection.getsockopt(socket.SOL_SOCKET, pacing._MAX_PACING_RATE)

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), timeout=5) as connection,
    ):
        unlimited = rate()
        with pacing.limited_to(megabits=80):
            assert rate() == 10_000_000
        assert rate() == unlimited
        assert not os.get_blocking(connection.fileno())


def test_a_build_without_cuda_leaves_the_gpu_alone():
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(_built, "CUDA_VERSION", ""),
    ):
        device, meaning = placement.choose_device(None)
    assert device.type == "cpu"
    assert meaning.startswith("fp8comm was built without CUDA")


def test_bad_models(model_folder, tmp_path):
    with pytest.raises(pretrained.ModelError, match=r"--length is 17; .* at most 16"):
        pretrained.Pretrained(model_folder, 17)
    with pytest.raises(pretrained.ModelError, match="is not a model's folder"):
        pretrained.Pretrained(str(tmp_path), 16)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(pretrained.ModelError, match="cannot be loaded as a causal"):
        pretrained.Pretrained(str(tmp_path), 16)


def test_no_row_is_in_two_places():
    data = corpus.Corpus(torch.arange(401), length=4, batch=5, ranks=2)
    batches = [batch for rank in range(2) for batch in data.held_out(rank)]
    for rank in range(2):
        one_pass = data.training(rank, seed=1)
        batches += [next(one_pass) for _ in range(9)]
    assert sorted(torch.cat(batches).tolist()) == torch.arange(401).unfold(0, 5, 4).tolist()
    with pytest.raises(corpus.TextError, match=r"has 400 tokens, .* need 401"):
        corpus.Corpus(torch.arange(400), length=4, batch=5, ranks=2)


def test_text_files(tmp_path):
    path = tmp_path / "text.txt"
    with pytest.raises(corpus.TextError, match="cannot be read: No such file"):
        corpus.read(str(path))
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert corpus.read(str(path)) == TEXT
    for text, encoding in ((TEXT, "cp1252"), (TEXT, "utf-16"), ("plain", "utf-16-le")):
        path.write_text(text, encoding=encoding)
        with pytest.raises(corpus.TextError, match="save it as UTF-8"):
            corpus.read(str(path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "0"], "--steps is 0"),
        (["--width", "100"], "--width is 100"),
        (["--width", "0"], "--width is 0"),
        (["--width", "64", "--model", "gpt2"], "leave it out with --model"),
        (["--lr", "nan"], "--lr is nan"),
        (["--seed", "-1"], "--seed is -1"),
        (["--text", ""], "--text is empty"),
        (["--recipe", "fp5"], "invalid choice: 'fp5'"),
        ([], "run it with torchrun"),
    ],
)
def test_bad_flags(words, message, capsys):
    with pytest.raises(SystemExit):
        train_fsdp.parse(words)
    assert message in capsys.readouterr().err
