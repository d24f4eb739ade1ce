"""What the sdist and the wheel hold, and that the main job runs after each way to install."""

import os
import re
import shutil
import sys
import tarfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from pathlib import Path

import pytest

from commands import BUILD_SECONDS, HERE, ROOT, run, unwrapped

PIP = ("-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-build-isolation", "--no-index", "--no-cache-dir")
# A user's environment knows nothing of the checkout or its builds.
OUTSIDE = {"PYTHONPATH": None, "SKBUILD_BUILD_DIR": None}
ON_THE_CPU = OUTSIDE | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def sources(base, *folders):
    paths = [path for folder in folders for path in (base / folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(base)) for path in paths if "__pycache__" not in path.parts}


def make_venv(folder, without=("fp8comm",)):
    """Its interpreter, which sees this one's packages but for those named."""
    venv.create(folder / "venv", symlinks=True)
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for site in sys.path:
        if site.endswith(("site-packages", "dist-packages")):
            for entry in Path(site).glob("*"):
                link = borrowed / entry.name
                if not link.is_symlink() and not any(name in entry.name for name in without):
                    link.symlink_to(entry)
    (site,) = folder.glob("venv/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder / "venv/bin/python"


def install(python, source, folder, *flags, env=OUTSIDE, fails=False):
    command = [python, *PIP, "install", *OFFLINE, *flags, source]
    return run(*command, cwd=folder, env=env, fails=fails)


def install_and_run_the_job(source, folder):
    python = make_venv(folder)
    install(python, source, folder)
    job = shutil.copy(HERE / "job.py", folder)

    def run_rank(rank):
        run(python, job, rank, folder / "store", cwd=folder, env=ON_THE_CPU, timeout=120)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_rank, "01"))
    return python


def check_metadata(text):
    fields = message_from_bytes(text)
    (version,) = re.findall(r"fp8comm VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    assert (fields["Name"], fields["Version"]) == ("fp8comm", version)
    assert [need for need in fields.get_all("Requires-Dist") if "extra" not in need] == [
        "torch>=2.11"
    ]
    assert fields["Description-Content-Type"] == "text/markdown"
    assert fields.get_payload(decode=True).strip() == (ROOT / "README.md").read_bytes().strip()


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    script = "import sys, build_backend; build_backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", script, folder, cwd=ROOT, env={"PYTHONPATH": str(ROOT / "scripts")})
    (path,) = folder.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if "SKBUILD_BUILD_DIR" not in os.environ:
        pytest.skip("SKBUILD_BUILD_DIR names no build to reuse; `make test` sets it")
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, *PIP, "wheel", *OFFLINE, "--no-deps", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


def test_the_sdist_holds_the_sources_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        members = {member.name.partition("/")[2]: member for member in archive}
        check_metadata(archive.extractfile(members["PKG-INFO"]).read())
    needed = sources(ROOT, "cmake", "include", "kernels", "plugin", "scripts", "src")
    assert needed | {"CMakeLists.txt", "Makefile", "README.md", "pyproject.toml"} <= set(members)
    assert members["scripts/setup.sh"].mode & 0o100
    built = re.compile(r"^(build|\.venv|\.git/)|_cache/|\.(a|o|so|pyc|whl|safetensors)$")
    assert not list(filter(built.search, members))


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/")}
    (metadata,) = (name for name in files if name.endswith(".dist-info/METADATA"))
    check_metadata(files[metadata])
    (extension,) = (name for name in files if name.startswith("fp8comm/_C.cpython"))
    expected = sources(ROOT / "plugin", "fp8comm", "_fp8comm_entry")
    packaged = {name for name in files if ".dist-info/" not in name}
    assert packaged == expected | {"fp8comm/_built.py", extension}


def test_the_wheel_needs_only_pytorch_and_the_systems_runtime(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".so"))
        dynamic = run("readelf", "--dynamic", archive.extract(name, tmp_path))
    needed = set(re.findall(r"\[lib([\w+]+)\.so", dynamic))
    system = {"c", "dl", "gcc_s", "m", "pthread", "rt", "stdc++"}
    assert needed - system == {"c10", "torch_cpu", "torch_python"}
    assert not re.search(r"\(R(UN)?PATH\)", dynamic)


def test_the_job_runs_from_the_wheel(wheel, tmp_path):
    install_and_run_the_job(wheel, tmp_path)


@pytest.mark.rebuilds
@pytest.mark.timeout(BUILD_SECONDS)
@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_the_job_runs_from_source(sdist, tmp_path, kind):
    """From git, it is the last commit that is tested."""
    source = sdist if kind == "sdist" else f"git+{ROOT.as_uri()}"
    python = install_and_run_the_job(source, tmp_path)
    assert "fp8comm works" in run(python, "-m", "fp8comm", cwd=tmp_path, env=ON_THE_CPU)


@pytest.mark.rebuilds
@pytest.mark.parametrize(
    ("absent", "advice"),
    [
        ("torch", "sees none.*pip install torch .*pip install --no-build-isolation SOURCE"),
        ("fmt", "needs the fmt library.*apt-get install libfmt-dev"),
        ("Python", "with its headers.*apt-get install python3-dev"),
    ],
)
def test_a_build_says_what_it_lacks(sdist, tmp_path, absent, advice):
    python = make_venv(tmp_path, without=("fp8comm", absent) if absent == "torch" else ("fp8comm",))
    hide = f"-Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_{absent}=ON"
    printed = unwrapped(install(python, sdist, tmp_path, "--no-deps", hide, fails=True))
    assert re.search(advice, printed), printed
    assert "fp8comm's build needs a C++20 compiler" in printed


@pytest.mark.rebuilds
@pytest.mark.parametrize("absent", ["scikit_build_core", "cmake", "ninja"])
def test_a_build_says_which_tool_it_lacks(sdist, tmp_path, absent):
    python = make_venv(tmp_path, without=("fp8comm", absent))
    path = tmp_path / "bin"
    path.mkdir()
    if absent != "cmake":
        (path / "cmake").symlink_to(shutil.which("cmake"))
    printed = install(python, sdist, tmp_path, env=OUTSIDE | {"PATH": str(path)}, fails=True)
    advice = f"fp8comm: .*{absent}.*; run `pip install scikit-build-core cmake ninja`"
    assert re.search(advice, printed, re.IGNORECASE), printed
