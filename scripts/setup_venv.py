"""Makes the project's venv from the interpreter that runs this, and installs packages into it.

If that interpreter has a supported torch, the venv sees its packages and changes none of them.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import venv
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def say(text: str) -> None:
    print(f"setup: {text}", flush=True)


def supported_torch() -> str | None:
    """This interpreter's version of torch, if it has one that will do."""
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    release = tuple(int(part) for part in version.split(".")[:2])
    return version if OLDEST_TORCH <= release <= NEWEST_TORCH else None


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def borrows_pip() -> bool:
    return has("pip") and supported_torch() is not None


def create(folder: Path) -> None:
    torch = supported_torch()
    say(f"making {folder} from {sys.executable}" + (f", reusing torch {torch}" if torch else ""))
    venv.create(folder, symlinks=True, with_pip=not borrows_pip())
    if torch:
        # --system-site-packages would not reach them if this interpreter is itself a venv.
        borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        (site_packages,) = folder.glob("lib/python*/site-packages")
        (site_packages / "borrowed.pth").write_text(
            "".join(f"import site; site.addsitedir({path!r})\n" for path in borrowed)
        )


def ensure(folder: Path, insist: bool) -> None:
    origin = folder / "origin"
    if Path(sys.prefix).resolve() == folder.resolve():
        return
    if not origin.exists():
        create(folder)
        origin.write_text(sys.prefix)
    elif insist and origin.read_text() != sys.prefix:
        sys.exit(
            f"setup: PYTHON is in {sys.prefix}, but {folder} was made from {origin.read_text()}; "
            f"remove {folder}, or name another with VENV="
        )


def install(python: Path, requirements: list[str]) -> None:
    """pip looks at no index for what is installed already."""
    # Most of torch's modules are never imported, and compiling them all is slow.
    options = ["--disable-pip-version-check", "--no-compile"]
    command = [str(python), "-m", "pip", "install", *options, *requirements]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as pip:
        for line in pip.stdout or ():
            if not line.startswith(("Requirement already satisfied", "Looking in")):
                print(line, end="", flush=True)
    if pip.returncode != 0:
        sys.exit(f"setup: pip could not install {' '.join(requirements)}")


def declared(python: Path, extra: str) -> list[str]:
    """What pyproject.toml lists for an extra or, given none, for building and running."""
    parser = "tomllib" if has("tomllib") else "tomli"
    if parser == "tomli":
        install(python, [parser])
    script = f"import json, sys, {parser}; print(json.dumps({parser}.load(sys.stdin.buffer)))"
    tables = json.loads(
        subprocess.check_output([python, "-c", script], input=PYPROJECT.read_bytes())
    )
    if extra:
        return list(tables["project"]["optional-dependencies"][extra])
    tested_torch = f"torch<{NEWEST_TORCH[0]}.{NEWEST_TORCH[1] + 1}"
    return [*tables["build-system"]["requires"], *tables["project"]["dependencies"], tested_torch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--can-create", action="store_true", help="exit 0 if a venv can be made")
    parser.add_argument("--venv", type=Path, default=Path(".venv"))
    parser.add_argument("--insist", action="store_true", help="refuse another interpreter's venv")
    parser.add_argument(
        "wanted", nargs="*", help="a requirement, [EXTRA] for an extra's, or [] for the plugin's"
    )
    arguments = parser.parse_args()
    if arguments.can_create:
        sys.exit(0 if has("ensurepip") or borrows_pip() else 1)

    ensure(arguments.venv, arguments.insist)
    python = arguments.venv / "bin" / "python"
    requirements: list[str] = []
    for wanted in arguments.wanted:
        requirements += declared(python, wanted[1:-1]) if wanted.startswith("[") else [wanted]
    say(f"installing into {arguments.venv}, where missing: {' '.join(requirements)}")
    install(python, requirements)


if __name__ == "__main__":
    main()
