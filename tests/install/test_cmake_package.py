"""A separate project builds against `cmake --install`, and runs."""

import os
import shutil
from pathlib import Path

import pytest

from commands import BUILD_SECONDS, HERE, ROOT, run, unwrapped

BUILD = Path(os.environ.get("FP8COMM_BUILD_DIR", ROOT / "build/cpp")).resolve()
MPIRUN = (ROOT / "cmake/mpirun-local", "2")


def install(build, folder):
    """To a prefix that is then moved."""
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


def configure(prefix, folder, wanted, *absent, fails=False):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DWANTED={wanted.replace(' ', ';')}"]
    options += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{package}=ON" for package in absent]
    source = shutil.copytree(HERE / "consumer", folder / "consumer")
    return run("cmake", "-S", source, "-B", folder / "built", "-GNinja", *options, fails=fails)


def consume(prefix, folder, wanted="", *absent):
    """What the program of each component that was found prints."""
    configure(prefix, folder, wanted, *absent)
    run("cmake", "--build", folder / "built")
    return {
        path.name.removeprefix("gather-"): run(*MPIRUN * ("mpi" in path.name), path, timeout=120)
        for path in (folder / "built").glob("gather-*")
    }


def components(folder, pattern):
    return {path.stem.removeprefix("libfp8comm_") for path in folder.glob(pattern)}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    assert BUILD.exists(), f"{BUILD} is missing: run `make build`, or set FP8COMM_BUILD_DIR"
    return install(BUILD, tmp_path_factory.mktemp("installed"))


def test_what_is_installed(prefix):
    assert sorted(os.listdir(prefix / "include/fp8comm")) == sorted(
        os.listdir(ROOT / "include/fp8comm")
    )
    assert components(prefix, "lib*/**/*.a") == components(BUILD, "*.a")
    assert os.listdir(prefix / "bin") == ["fp8comm-perf"]
    package = list(prefix.rglob("*.cmake"))
    assert package
    for path in package:
        for place in (ROOT, BUILD, prefix.parent, "/usr/"):
            assert str(place) not in path.read_text(), path


def test_the_sweep_runs(prefix):
    flags = ["--transport", "mpi", "-b", "64K", "-e", "64K", "-n", "2", "-T", "60"]
    assert "65536" in run(*MPIRUN, prefix / "bin/fp8comm-perf", *flags, timeout=120)


def test_every_target_links_and_runs(prefix, tmp_path):
    printed = consume(prefix, tmp_path, "0.1")
    assert set(printed) == components(BUILD, "*.a")
    for component, text in printed.items():
        assert text.count("gathered") == (2 if "mpi" in component else 1)


@pytest.mark.parametrize("wanted", ["", "COMPONENTS core OPTIONAL_COMPONENTS mpi"])
def test_a_consumer_needs_no_mpi_unless_it_asks(prefix, tmp_path, wanted):
    configure(prefix, tmp_path, wanted, "MPI")
    targets = (tmp_path / "built/build.ninja").read_text()
    assert "gather-core" in targets
    assert "mpi.a" not in targets


@pytest.mark.parametrize(
    ("wanted", "absent", "message"),
    [
        ("COMPONENTS mpi", ["MPI"], "Component mpi: MPI was not found; install it"),
        ("", ["fmt"], "libfmt-dev"),
        ("COMPONENTS gloo", [], "no such component; they are core, mpi, nccl and nccl_mpi"),
        ("99.0", [], 'compatible with requested version "99.0"'),
    ],
)
def test_refusals(prefix, tmp_path, wanted, absent, message):
    assert message in unwrapped(configure(prefix, tmp_path, wanted, *absent, fails=True))


def test_a_program_that_asks_for_an_older_version_gets_this_one(prefix, tmp_path):
    configure(prefix, tmp_path, "0.0")
    assert "gather-core" in (tmp_path / "built/build.ninja").read_text()


def test_an_mpi_without_headers_counts_as_missing(prefix, tmp_path, monkeypatch):
    wrapper = tmp_path / "mpicxx"
    wrapper.write_text(
        f"""#!/bin/sh
case $1 in
  *incdirs) echo {tmp_path}/include ;;
  *compile) echo -I{tmp_path}/include ;;
  *) exec {shutil.which("mpicxx")} "$@" ;;
esac
"""
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    probe = ROOT / "scripts/probe"
    run("cmake", "-S", probe, "-B", tmp_path / "probe", "-GNinja", "-DLIBRARIES=MPI")
    assert (tmp_path / "probe/missing.txt").read_text() == "libopenmpi-dev"
    options = [f"-DFP8COMM_{part}=OFF" for part in ("CUDA", "TESTS", "PERF")]
    run("cmake", "-S", ROOT, "-B", tmp_path / "build", "-GNinja", *options)
    targets = (tmp_path / "build/build.ninja").read_text()
    assert "libfp8comm_core.a" in targets
    assert "libfp8comm_mpi.a" not in targets
    refusal = configure(prefix, tmp_path, "COMPONENTS mpi", fails=True)
    assert "MPI was not found; install it" in unwrapped(refusal)


@pytest.mark.rebuilds
@pytest.mark.timeout(BUILD_SECONDS)
@pytest.mark.parametrize(
    ("without", "package", "lost"), [("CUDA", "CUDAToolkit", "nccl"), ("MPI", "MPI", "mpi")]
)
def test_a_build_without(tmp_path, without, package, lost):
    build = tmp_path / "build"
    options = [f"-DFP8COMM_{without}=OFF", "-DFP8COMM_TESTS=OFF", "-DFP8COMM_PERF=OFF"]
    run("cmake", "-S", ROOT, "-B", build, "-GNinja", *options)
    run("cmake", "--build", build)
    prefix = install(build, tmp_path)
    shutil.rmtree(build)

    printed = consume(prefix, tmp_path, "", package)
    assert set(printed) == {name for name in components(BUILD, "*.a") if lost not in name}
    expected = "gathered; no CUDA" if without == "CUDA" else "gathered"
    assert all(expected in text for text in printed.values()), printed
    refusal = configure(prefix, tmp_path / "again", f"COMPONENTS {lost}", fails=True)
    assert "rebuild fp8comm with -DFP8COMM_MPI=ON" in unwrapped(refusal)


def test_an_nvcc_that_cannot_compile_the_kernels_is_refused(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.0, V12.0.76'\n")
    nvcc.chmod(0o755)
    options = ["-GNinja", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    output = run("cmake", "-S", ROOT, "-B", tmp_path / "built", *options, fails=True)
    assert f"needs CUDA 12.1 or newer, and {nvcc} is 12.0." in unwrapped(output)
