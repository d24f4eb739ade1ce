"""Runs this interpreter's clang-tidy on sources, each with the flags of its own build."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = (sys.executable, "-c", "import clang_tidy; clang_tidy.clang_tidy()")
CONFIG = Path(__file__).resolve().parent.parent / ".clang-tidy"

Arguments = tuple[str, ...]


def cuda_arguments(unit: Path, command: str, build: Path) -> Arguments:
    """nvcc's flags, as clang takes them. Its host pass parses the device code too."""
    # The nvcc on PATH may be a wrapper that lies outside its toolkit.
    found = next(build.glob("CMakeFiles/*/CMakeCUDACompiler.cmake")).read_text()
    (toolkit,) = re.findall(r'set\(CMAKE_CUDA_COMPILER_TOOLKIT_ROOT "(.*)"\)', found)
    flags = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-std=c++20", "-w"]
    flags += [word for word in shlex.split(command) if word.startswith(("-D", "-I"))]
    return (str(unit), "--", *flags)


def cxx_arguments(unit: Path, build: Path) -> Arguments:
    # The compiler reports its own warnings, and has flags that clang lacks.
    return (str(unit), f"-p={build}", "--extra-arg=-w", "--extra-arg=-Wno-error")


def runs(builds: list[Path]) -> dict[Path, Arguments]:
    """For each source, the run that checks it as the first build to have it compiles it."""
    found: dict[Path, Arguments] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            unit = Path(entry["file"]).resolve()
            if unit.parent.name == "Unity":
                run = ("--checks=-bugprone-suspicious-include", *cxx_arguments(unit, build))
                for member in re.findall(r'#include "(.*)"', unit.read_text()):
                    found.setdefault((unit.parent / member).resolve(), run)
            elif unit.suffix == ".cu":
                found.setdefault(unit, cuda_arguments(unit, entry["command"], build))
            else:
                found.setdefault(unit, cxx_arguments(unit, build))
    return found


def is_clean(run: Arguments) -> bool:
    command = [*CLANG_TIDY, "--quiet", f"--config-file={CONFIG}", *run]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a header is checked where included")
    parser.add_argument("--builds", nargs="+", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    known = runs(arguments.builds)
    sources = [path for path in arguments.files if path.suffix in (".cpp", ".cu")]
    unbuilt = [str(path) for path in sources if path.resolve() not in known]
    wanted = sorted({known[path.resolve()] for path in sources if path.resolve() in known})
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = list(pool.map(is_clean, wanted))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} translation units are clean")
    if unbuilt:
        sys.exit(f"clang-tidy: no build on this machine compiles {', '.join(unbuilt)}")
    sys.exit(0 if all(clean) else 1)


if __name__ == "__main__":
    main()
