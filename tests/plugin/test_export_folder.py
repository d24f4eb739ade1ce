"""However export.save ends, its folder holds a whole checkpoint, or plainly none."""

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

from export_models import assert_same, index_of, quantized, read
from fp8comm import export
from fp8comm.export import _folder, _tensors

LOCK, INDEX = ".fp8comm-lock", "model.safetensors.index.json"


class Version:
    """A model, and the checkpoint that it should give."""

    def __init__(self, seed, exempt=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3)))
        self.wide = [] if exempt is None else [exempt]
        in_fp8 = "|".join({"0", "1", "2"} - {exempt})
        self.expected = quantized(self.model.state_dict(), in_fp8)

    def save(self, folder):
        export.save(self.model, folder, exempt=[f"{name}.weight" for name in self.wide])

    def is_in(self, folder):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        found = read(folder)
        return (
            config["modules_to_not_convert"] == self.wide
            and found.keys() == self.expected.keys()
            and all(
                torch.equal(t.float(), self.expected[name].float()) for name, t in found.items()
            )
        )


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(_folder, "FILE_BYTES", 2 * 128 * 128 + 4)
    monkeypatch.setattr(_tensors, "BATCH_BYTES", 128 * 128)


@contextmanager
def before_each_change(action):
    """Calls `action` ahead of everything that writes, moves, removes or flushes a file."""

    def guarded(function):
        def call(*args, **kwargs):
            action()
            return function(*args, **kwargs)

        return call

    places = [(Path, name) for name in ("rename", "replace", "unlink", "write_text")]
    with ExitStack() as stack:
        for owner, name in [*places, (safetensors.torch, "save_file")]:
            stack.enter_context(mock.patch.object(owner, name, guarded(getattr(owner, name))))
        stack.enter_context(mock.patch("os.fsync", side_effect=lambda _: action()))
        yield


def fail_at(step):
    steps = itertools.count()

    def action():
        if next(steps) == step:
            raise OSError(errno.ENOSPC, "No space left on device")

    return action


def has_no_leftovers(folder):
    names = set(os.listdir(folder)) - {LOCK, "tokenizer.json"}
    return not names or names == {"config.json", INDEX, *index_of(folder)["weight_map"].values()}


each_start = pytest.mark.parametrize(
    "earlier",
    [None, Version(1), Version(1, exempt="1")],
    ids=["new folder", "same config", "other config"],
)


def prepared(folder, earlier):
    folder.mkdir()
    (folder / "tokenizer.json").write_text("{}")
    if earlier:
        earlier.save(folder)
    return folder


@each_start
def test_an_error_at_any_step(earlier, tmp_path):
    new, start = Version(2), prepared(tmp_path / "start", earlier)
    for step in itertools.count():
        folder = shutil.copytree(start, tmp_path / str(step))
        try:
            with before_each_change(fail_at(step)):
                new.save(folder)
            break
        except OSError:
            pass
        assert (folder / "tokenizer.json").exists()
        if not ((folder / "config.json").exists() and new.is_in(folder)):
            assert has_no_leftovers(folder)
            assert earlier.is_in(folder) if earlier else not (folder / INDEX).exists()
    assert step > 8
    assert new.is_in(folder)
    assert has_no_leftovers(folder)


@each_start
def test_a_kill_at_any_step(earlier, tmp_path):
    """A copy of the folder at some moment is what a kill would have left."""
    new, folder, moments = Version(2), prepared(tmp_path / "live", earlier), []
    with before_each_change(
        lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
    ):
        new.save(folder)
    assert len(moments) > 8
    for left in moments:
        is_new = False
        if (left / "config.json").exists():
            is_new = new.is_in(left)
            assert is_new or earlier.is_in(left)
        else:
            assert not earlier or earlier.wide
        # The next save puts things in order, even if it fails too.
        with mock.patch("safetensors.torch.save_file", side_effect=KeyboardInterrupt):  # noqa: SIM117
            with pytest.raises(KeyboardInterrupt):
                new.save(left)
        assert has_no_leftovers(left)
        survivor = new if is_new else earlier
        assert survivor.is_in(left) if survivor else not (left / INDEX).exists()


def test_the_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    version, folder = Version(1), tmp_path / "a b" / "c"
    version.save("~/a b/c/")
    assert_same(read(folder), version.expected)
    index = index_of(folder)
    assert index["metadata"]["total_size"] == 3 * (128 * 128 + 4)
    places = index["weight_map"]
    assert len(set(places.values())) == 2
    assert all(places[f"{i}.weight"] == places[f"{i}.weight_scale_inv"] for i in range(3))
    assert (folder / places["0.weight"]).stat().st_mode == (folder / INDEX).stat().st_mode


def test_saves_at_the_same_time_take_turns(tmp_path):
    versions = [Version(seed, exempt=str(seed)) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda version: version.save(tmp_path), versions))
    assert any(version.is_in(tmp_path) for version in versions)
    assert has_no_leftovers(tmp_path)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "config.json"]
)
def test_what_is_not_an_export_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text("the masters")
    with pytest.raises(FileExistsError, match=f"holds .*{name}.*; choose another folder"):
        Version(1).save(tmp_path)
    assert os.listdir(tmp_path) == [name]
    with pytest.raises(NotADirectoryError, match="is a file"):
        Version(1).save(tmp_path / name)


def test_the_config_of_a_checkpoint_in_any_format_is_never_replaced(tmp_path):
    config = '{"model_type": "mine", "hidden": 256}'
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.pt").write_text("the masters")
    with pytest.raises(FileExistsError, match=r"holds config\.json, which export\.save did not"):
        Version(1).save(tmp_path)
    assert (tmp_path / "config.json").read_text() == config


def test_one_stage_never_replaces_another(tmp_path):
    first = Version(1)
    first.save(tmp_path)
    with pytest.raises(FileExistsError, match=r"with 0\.weight, which model lacks; give each"):
        export.save(first.model[1:], tmp_path)
    assert first.is_in(tmp_path)
    assert has_no_leftovers(tmp_path)
