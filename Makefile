# Every target first installs what it lacks, and says so: see scripts/setup.sh.
#
#   make demo            gather a synthetic checkpoint in FP8, then train with FSDP over a slow link
#   make test            the product's tests; test-cpp and test-python are its halves
#   make test-all        those, test-pytorch-suite, test-deterministic and test-benchmarks
#   make test-torch      the Python tests on PyTorch TORCH=2.11.0 or any other, in their own venv
#   make test-install    install in every supported way, building afresh, and run from there
#   make bench           the benchmarks, into RESULTS
#   make peer-check      check peer memory across this machine's GPUs, and time it against NCCL
#   make sanitize        the CUDA tests under compute-sanitizer
#   make memory          the host tests under AddressSanitizer and UBSan
#   make races           the tests of snapshots, watchdogs and threads under ThreadSanitizer
#   make soak            the soak tests at full length
#   make gpu             test-all, sanitize and bench; make -k goes on after a failure
#   make lint            formatters, linters and the order of includes; make format formats
#   make architectures   compile the CUDA code for every supported GPU
#
# PYTHON=... names the interpreter that VENV is made from, and whose torch it reuses.
# CPP_OPTIONS=... adds options of CMake to the C++ build.

BUILD ?= build
VENV ?= .venv
RESULTS ?= $(BUILD)/results
# nproc would report these limits on threads in place of the cores.
JOBS ?= $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)

export PYTHON
export VENV
# The tests start many ranks, each of which would otherwise compile PyTorch's sources anew.
unexport PYTHONDONTWRITEBYTECODE
# Installers of the CUDA toolkit leave its programs off the path.
export PATH := $(PATH):$(or $(CUDA_HOME),/usr/local/cuda)/bin
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Inside the venv, since it holds paths to that venv's torch.
export SKBUILD_BUILD_DIR := $(abspath $(VENV)/plugin-build)

ARCHITECTURES := 80-real;86-real;89-real;90-real;100-real;120-real
SANITIZERS := sanitize-memcheck sanitize-racecheck sanitize-initcheck
SETUPS := setup-cpp setup-plugin setup-sanitizer
# What pyproject.toml requires, with a torch that has been tested.
PLUGIN_NEEDS := '[]'
CLANG_TOOLS := clang-format==22.1.8 clang-tidy==22.1.8
# A package that the venv reuses has no script in it.
CLANG_FORMAT := $(VENV)/bin/python -c 'import clang_format; clang_format.clang_format()'
TWO_RANKS := OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo \
  timeout --foreground 600 \
  $(VENV)/bin/python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2
PYTEST := FP8COMM_BUILD_DIR=$(abspath $(BUILD)/cpp) $(VENV)/bin/python -m pytest
PYTORCH_SUITE := tests/plugin/test_torch_suite.py
CXX_FILES = $(wildcard $(shell git ls-files -co --exclude-standard '*.[ch]pp' '*.cu' '*.cuh'))

.PHONY: demo test test-cpp test-python test-torch gpu bench sanitize $(SANITIZERS) races memory lint \
        sanitize-processes format architectures build build-minimal builds plugin $(SETUPS)
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif

# The gather takes the machine's own link, and the training a slow one, which is what FP8 is for.
demo: plugin
	$(TWO_RANKS) plugin/examples/gather_checkpoint.py --synthetic
	$(TWO_RANKS) plugin/examples/train_fsdp.py --slow-link --steps 10
	@printf '\n%s\n  %s\n' 'To learn what to expect on your own links, with a rank for each GPU:' \
	  '$(VENV)/bin/python -m torch.distributed.run --standalone --nproc-per-node 2 -m fp8comm bench'

test: builds test-cpp test-python

# Only --verbose shows the cases that GoogleTest skipped.
test-cpp: build
	ctest --test-dir $(BUILD)/cpp --output-on-failure --verbose --no-tests=error

test-python: builds
	$(PYTEST) --ignore tests/perf --ignore $(PYTORCH_SUITE)

.PHONY: test-all test-pytorch-suite test-deterministic test-benchmarks
test-all: test test-pytorch-suite test-deterministic test-benchmarks

# PyTorch's own tests of torch.distributed, on our backend.
test-pytorch-suite: builds
	$(PYTEST) $(PYTORCH_SUITE)

# The plugin's tests again, with every rank in PyTorch's deterministic mode.
test-deterministic: builds
	$(PYTEST) --deterministic -q -rfE tests/plugin

# The tests of the tools in perf/.
test-benchmarks: builds
	$(PYTEST) tests/perf

# Its venv borrows no package, so that no library of another torch can be loaded.
test-torch: OWN_VENV = $(abspath $(VENV)-torch-$(TORCH))
test-torch: setup-plugin
	$(if $(TORCH),,$(error name a version of PyTorch, as in: make test-torch TORCH=2.11.0))
	test -x $(OWN_VENV)/bin/pip || $(or $(PYTHON),python3) -m venv $(OWN_VENV)
	@$(MAKE) --no-print-directory test-python test-pytorch-suite test-deterministic \
	  VENV=$(OWN_VENV) PYTHON=$(OWN_VENV)/bin/python \
	  PLUGIN_NEEDS='torch==$(TORCH) scikit-build-core'

.PHONY: test-install
test-install: builds
	$(PYTEST) -v -m '' tests/install

gpu: export FP8COMM_TEST_HUGE = 1
gpu: test-all sanitize bench

bench: builds
	@scripts/setup.sh python matplotlib
	perf/sweep/bench.sh $(BUILD)/cpp $(RESULTS) $(VENV)/bin/python

.PHONY: peer-check
peer-check: build
	perf/peer/check.sh $(BUILD)/cpp $(RESULTS)/peer

sanitize: $(SANITIZERS) sanitize-processes
# NCCL probes with CUDA calls that may fail, and some tests make them fail, so those are no errors.
SANITIZER := compute-sanitizer --error-exitcode 1 --report-api-errors no
SANITIZED := *cuda*:-*Huge*:*Stall*:*/Soak.*:*peer_5*:*peer_8*
# It looks only within a kernel, and slows each launch a hundredfold.
sanitize-racecheck: SANITIZED := Local/*/cuda:-*Huge*:*Stall*:*RandomTensors*:*EveryWide*
$(SANITIZERS): sanitize-%: setup-sanitizer build
	cmake/mpirun-local 1 $(SANITIZER) --tool $* \
	  $(BUILD)/cpp/bin/fp8comm-tests --gtest_filter='$(SANITIZED)'
# NCCL's own kernels read whole words, past the end of an odd count of bytes.
sanitize-processes: setup-sanitizer build
	cmake/mpirun-local 2 $(SANITIZER) --kernel-name-exclude kns=nccl \
	  $(BUILD)/cpp/bin/fp8comm-tests --gtest_filter='Ranks/Peer.Soak*/peer_nccl'

SANITIZE_races := thread
SANITIZE_memory := address,undefined
races memory: setup-cpp
	cmake -S . -B $(BUILD)/$@ -G Ninja -DCMAKE_BUILD_TYPE=None -DFP8COMM_CUDA=OFF -DFP8COMM_PERF=OFF \
	  -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=$(SANITIZE_$@) -fno-sanitize-recover=all'
	cmake --build $(BUILD)/$@ --target fp8comm-tests fp8comm-watchdog-tests
	tests/sanitize.sh $@ $(BUILD)/$@/bin

.PHONY: soak
soak: export FP8COMM_TEST_SOAK = 100
soak: export MPIRUN_SECONDS = 3600
soak: builds
	cmake/mpirun-local 1 $(BUILD)/cpp/bin/fp8comm-tests --gtest_filter='Local*Soak*'
	cmake/mpirun-local 2 $(BUILD)/cpp/bin/fp8comm-tests --gtest_filter='Ranks*Soak*'
	$(VENV)/bin/python -m pytest tests/plugin/test_soak.py

# clang-tidy reads each file's flags from a build that has the file.
lint: builds build-minimal
	@scripts/setup.sh python '[lint]' $(CLANG_TOOLS)
	$(VENV)/bin/python .ci/layers.py
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/python -m mypy $(wildcard scripts/*.py .ci/*.py)
	@$(VENV)/bin/python .ci/tidy.py --jobs $(JOBS) $(CXX_FILES) \
	  --builds $(BUILD)/cpp $(SKBUILD_BUILD_DIR) $(BUILD)/minimal

format:
	@scripts/setup.sh python '[lint]' $(CLANG_TOOLS)
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(VENV)/bin/python -m ruff format .

architectures: setup-cpp
	cmake -S . -B $(BUILD)/architectures -G Ninja -DFP8COMM_CUDA=ON \
	  -DCMAKE_CUDA_ARCHITECTURES='$(ARCHITECTURES)' -DCMAKE_CUDA_FLAGS='-Werror all-warnings'
	cmake --build $(BUILD)/architectures --target \
	  $$(ninja -C $(BUILD)/architectures -t targets all | grep -o '^[^ ]*\.cu\.o')

build: setup-cpp
	cmake -S . -B $(BUILD)/cpp -G Ninja $(CPP_OPTIONS)
	cmake --build $(BUILD)/cpp

# What a machine without the CUDA toolkit builds. It is never run, so it is not optimized.
build-minimal: setup-cpp
	cmake -S . -B $(BUILD)/minimal -G Ninja -DCMAKE_BUILD_TYPE=None -DFP8COMM_CUDA=OFF
	cmake --build $(BUILD)/minimal

# torch does not require NumPy, but warns without it, and its object collectives use it.
plugin: setup-plugin
	@scripts/setup.sh python $(PLUGIN_NEEDS) numpy $(EXTRA:%='[%]')
	$(VENV)/bin/python -m pip install --no-build-isolation --no-deps .

# Side by side, so that neither a download of torch nor a link leaves cores idle.
builds: setup-cpp setup-plugin
	@$(MAKE) --no-print-directory -j2 SIDE_BY_SIDE=1 -o setup-cpp -o setup-plugin \
	  EXTRA=test build plugin

$(SETUPS): setup-%:
	@scripts/setup.sh $*
