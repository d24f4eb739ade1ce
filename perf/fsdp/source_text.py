"""Real text that needs no download: the Python sources and documents of installed packages."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

# A fixed list, so that installing something else does not change the text between two runs.
PACKAGES = (
    *("torch", "transformers", "jax", "flax", "timm", "torchvision", "lightning", "cupy", "numba"),
    *("numpy", "scipy", "sympy", "pandas", "xarray", "statsmodels", "sklearn", "skimage"),
    *("matplotlib", "networkx"),
)
_SUFFIXES = (".py", ".rst", ".md")
# Larger files are mostly generated tables.
_LARGEST_FILE = 300_000
_FILES_AT_ONCE = 256


@dataclass(frozen=True)
class Text:
    """No file is in both parts, and no paragraph occurs twice."""

    training: bytes
    held_out: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.training + self.held_out).hexdigest()


def installed(packages: Iterable[str]) -> list[Path]:
    specs = filter(None, map(find_spec, packages))
    return [Path(spec.origin).parent for spec in specs if spec.origin]


def _shuffled_files(folders: Iterable[Path]) -> list[Path]:
    """In an order that depends only on their names within the packages."""
    files = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            inside = Path(parent).relative_to(folder.parent).as_posix()
            for name in names:
                if name.endswith(_SUFFIXES):
                    files[hashlib.sha256(f"{inside}/{name}".encode()).digest()] = Path(parent, name)
    return [files[key] for key in sorted(files)]


def _new_text(files: list[Path]) -> Iterator[bytes]:
    """Each file, less the paragraphs that came before."""
    seen: set[bytes] = set()
    with ThreadPoolExecutor(8) as readers:
        for start in range(0, len(files), _FILES_AT_ONCE):
            for content in readers.map(Path.read_bytes, files[start : start + _FILES_AT_ONCE]):
                if len(content) <= _LARGEST_FILE:
                    paragraphs = [p for p in dict.fromkeys(content.split(b"\n\n")) if p not in seen]
                    seen.update(paragraphs)
                    yield b"".join(paragraph + b"\n\n" for paragraph in paragraphs)


def read(folders: list[Path], training_bytes: int, held_out_bytes: int) -> Text:
    texts = _new_text(_shuffled_files(folders))

    def take(size: int) -> bytes:
        taken = bytearray()
        for text in texts:
            taken += text
            if len(taken) >= size:
                return bytes(taken[:size])
        raise ValueError(
            f"the sources of {[folder.name for folder in folders]} ended after {len(taken):,} of "
            f"{size:,} bytes; install more of {', '.join(PACKAGES)}"
        )

    return Text(take(training_bytes), take(held_out_bytes))
