"""Writes a checkpoint into a folder so that, whenever it stops, no reader is misled.

New files of weights get names that the earlier ones do not have, and count only once the index
names them. If the index alone changes, one rename is the whole switch. Otherwise config.json, which
every loader needs, goes first and comes back last, and a journal holds the earlier small files.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from fp8comm.export._layout import SCALES

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
# A file of weights holds at most so many bytes, unless one tensor does. It is built in host memory.
FILE_BYTES = 2 << 30

_SCRATCH = ".fp8comm-unfinished"
_OURS = re.compile(r"model-\d+-of-\d+\.fp8-(\d+)\.safetensors")
_WEIGHTS = re.compile(r".*\.safetensors|.*model.*\.bin")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _text_of(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8")
    except FileNotFoundError:
        return None


class Draft:
    """A checkpoint that nobody can load until commit()."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scratch = folder / _SCRATCH
        self._journal = self._scratch / "journal"
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = self._total_bytes = 0
        # The names of the tensors in each file that is written.
        self._files: list[list[str]] = []

    def add(self, name: str, tensor: torch.Tensor, joins_previous: bool) -> None:
        """joins_previous: it must be in the same file as the last one."""
        if (
            self._pending
            and self._pending_bytes + tensor.nbytes > FILE_BYTES
            and not joins_previous
        ):
            self._flush()
        # The copy also parts tied weights, which safetensors would refuse.
        self._pending[name] = tensor.to("cpu", copy=True)
        self._pending_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes

    def _flush(self) -> None:
        from safetensors.torch import save_file

        path = self._scratch / str(len(self._files))
        save_file(self._pending, path, {"format": "pt"})
        # safetensors lets only the owner read it, and an engine may run as another user.
        path.chmod(self._scratch.stat().st_mode & 0o666)
        _sync(path)
        self._files.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _put(self, path: Path, text: str | None) -> None:
        """Replaces or removes a small file, in one step."""
        if text is None:
            path.unlink(missing_ok=True)
        else:
            temporary = self._scratch / "text"
            temporary.write_text(text, encoding="utf-8")
            _sync(temporary)
            temporary.replace(path)
        _sync(path.parent)

    def _switch_to(self, texts: Mapping[str, str | None]) -> None:
        self._put(self._folder / CONFIG, None)
        for name in sorted(texts, key=lambda name: name == CONFIG):
            self._put(self._folder / name, texts[name])

    def commit(self, configs: Mapping[str, str], metadata: Mapping[str, object]) -> None:
        """configs: the text of config.json, and of any other small file."""
        self._flush()
        folder = self._folder
        weight_map: dict[str, str] = {}
        earlier = (_OURS.fullmatch(path.name) for path in folder.iterdir())
        version = 1 + max((int(match[1]) for match in earlier if match), default=0)
        for i, names in enumerate(self._files):
            file = f"model-{i + 1:05}-of-{len(self._files):05}.fp8-{version}.safetensors"
            (self._scratch / str(i)).rename(folder / file)
            weight_map |= dict.fromkeys(names, file)
        _sync(folder)
        metadata = {"total_size": self._total_bytes, **metadata}
        index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2) + "\n"

        before = {name: _text_of(folder / name) for name in configs}
        if before == configs:
            self._put(folder / INDEX, index)
        else:
            self._put(self._journal, json.dumps(before | {INDEX: _text_of(folder / INDEX)}))
            self._switch_to({**configs, INDEX: index})

    def begin(self) -> None:
        self.tidy()
        self._scratch.mkdir()

    def tidy(self) -> None:
        """Undoes a switch that was cut short, and removes our files that no index names."""
        if not self._scratch.exists():
            return
        if (journal := _text_of(self._journal)) and not (self._folder / CONFIG).exists():
            self._switch_to(json.loads(journal))
        index = _text_of(self._folder / INDEX) or ""
        for path in list(self._folder.iterdir()):
            if _OURS.fullmatch(path.name) and path.name not in index:
                path.unlink()
        shutil.rmtree(self._scratch)


def _refuse_other_checkpoints(operation: str, folder: Path, configs: Mapping[str, str]) -> None:
    names = sorted(os.listdir(folder))
    others = [name for name in names if _WEIGHTS.fullmatch(name) and not _OURS.fullmatch(name)]
    if _SCRATCH not in names and not any(map(_OURS.fullmatch, names)):
        others += [n for n in names if n in configs and _text_of(folder / n) != configs[n]]
    if others:
        raise FileExistsError(
            f"{operation}: {folder} holds {others[0]}, which export.save did not write and will "
            "not replace; choose another folder"
        )


def _refuse_to_drop_tensors(operation: str, folder: Path, names: Collection[str]) -> None:
    earlier = json.loads(_text_of(folder / INDEX) or "{}").get("weight_map", ())
    if dropped := [name for name in earlier if name.removesuffix(SCALES) not in names]:
        raise FileExistsError(
            f"{operation}: {folder} holds an export with {dropped[0]}, which model lacks; give "
            "each model, and each stage of a pipeline, a folder of its own"
        )


@contextmanager
def drafting(
    operation: str, folder: Path, configs: Mapping[str, str], names: Collection[str] | None
) -> Iterator[Draft]:
    """Waits for any other process that is saving there.

    configs: as for commit().
    names: those of the model's tensors, or None if it is known to be a whole model.
    """
    from filelock import FileLock

    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{operation}: {folder} is a file; it takes a folder")
    folder.mkdir(parents=True, exist_ok=True)
    _refuse_other_checkpoints(operation, folder, configs)
    with FileLock(folder / ".fp8comm-lock"):
        draft = Draft(folder)
        draft.begin()
        try:
            if names is not None:
                _refuse_to_drop_tensors(operation, folder, names)
            yield draft
        finally:
            draft.tidy()
