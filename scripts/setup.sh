#!/bin/bash
# Installs what is missing, and touches the network for nothing else.
#
#   setup.sh cpp                    Debian packages for the library, its tests and its benchmarks
#   setup.sh plugin                 Debian packages for the PyTorch plugin
#   setup.sh python REQUIREMENT...  Python packages, into $VENV: see setup_venv.py
#   setup.sh sanitizer              installs nothing, and fails where compute-sanitizer cannot run
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python3}
missing=()

fail() {
  echo "setup: $*" >&2
  exit 1
}

has_gpu() {
  nvidia-smi -L >/dev/null 2>&1
}

# need PACKAGE TEST...
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

install_missing() {
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null ||
    fail "there is no apt-get; install the equivalents of these Debian packages: ${missing[*]}"
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo; as root, apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  echo "setup: installing with apt-get: ${missing[*]}"
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}"
  missing=()
}

# The argument is a CMake list of packages for find_package.
install_libraries() {
  need g++ command -v "${CXX:-c++}"
  need cmake command -v cmake
  need ninja-build command -v ninja
  install_missing
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cmake -S "$here/probe" -B "$scratch" -G Ninja -DLIBRARIES="$1" >/dev/null
  read -ra missing <<<"$(<"$scratch/missing.txt")"
  install_missing
  if has_gpu && ! command -v "${CUDACXX:-nvcc}" >/dev/null; then
    echo "setup: there is a GPU but no nvcc, so fp8comm will run on the CPU alone." \
      "Install the CUDA toolkit to use the GPU."
  fi
}

install_python() {
  if [[ -n ${PYTHON:-} ]]; then
    command -v "$PYTHON" >/dev/null || fail "PYTHON is '$PYTHON', which is not a program"
  fi
  need python3 command -v "$python"
  install_missing
  need python3-venv "$python" "$here/setup_venv.py" --can-create
  install_missing
}

case ${1:-} in
  cpp)
    need openmpi-bin command -v mpirun
    install_libraries 'fmt;MPI;GTest;CLI11;nlohmann_json'
    ;;
  plugin)
    install_python
    need python3-dev test -f \
      "$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')/Python.h"
    install_libraries fmt
    ;;
  python)
    install_python
    exec "$python" "$here/setup_venv.py" --venv "${VENV:-.venv}" ${PYTHON:+--insist} "${@:2}"
    ;;
  sanitizer)
    has_gpu || fail "compute-sanitizer needs a GPU, and nvidia-smi lists none"
    command -v compute-sanitizer >/dev/null ||
      fail "compute-sanitizer was not found; install the CUDA toolkit, or set CUDA_HOME"
    ;;
  *) fail "the first argument is '${1:-}'; it takes cpp, plugin, python or sanitizer" ;;
esac
