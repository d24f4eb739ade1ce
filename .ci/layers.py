"""Checks that each C++ file includes only its own layer and the layers beneath it."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up.
LAYERS = (
    "include/fp8comm",
    "kernels",
    "src/runtime",
    "src/ops",
    "src/transport",
    "src/plan",
    "src/execute",
    "src/communicator",
    "src/collectives",
    "src/fsdp",
    "src/bridge",
    "plugin/csrc",
)
# A layer that is listed here may use only these of the layers beneath it.
RESTRICTED = {"plugin/csrc": ("include/fp8comm", "src/bridge")}
TOP_FOLDERS = {layer.partition("/")[0] for layer in LAYERS}
SUFFIXES = {".cpp", ".hpp", ".cu", ".cuh", ".h"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def layer_of(path: Path) -> str | None:
    return next((layer for layer in LAYERS if path.is_relative_to(layer)), None)


def allowed_for(layer: str) -> tuple[str, ...]:
    return (*RESTRICTED.get(layer, LAYERS[: LAYERS.index(layer)]), layer)


def resolve(root: Path, source: Path, name: str) -> Path | None:
    """The project's file that an include names, looked up as the compiler does."""
    for folder in (source.parent, Path(), Path("include")):
        path = Path(os.path.normpath(folder / name))
        if (root / path).is_file():
            return path
    return None


def problems_in(root: Path, source: Path) -> Iterator[str]:
    layer = layer_of(source)
    if layer is None:
        yield f"{source}: its folder is in no layer; add it to LAYERS in .ci/layers.py"
        return
    allowed = allowed_for(layer)
    for number, line in enumerate((root / source).read_text(encoding="utf-8").splitlines(), 1):
        match = INCLUDE.match(line)
        target = resolve(root, source, match[1]) if match else None
        if target and layer_of(target) not in allowed:
            yield f"{source}:{number}: includes {target}; {layer} may use {', '.join(allowed)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).resolve().parents[1])
    root = parser.parse_args().root
    files = (path for folder in TOP_FOLDERS for path in (root / folder).rglob("*"))
    sources = sorted(path.relative_to(root) for path in files if path.suffix in SUFFIXES)
    if not sources:
        parser.error(f"{root} holds no C++ sources in {', '.join(sorted(TOP_FOLDERS))}")
    problems = [problem for source in sources for problem in problems_in(root, source)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
