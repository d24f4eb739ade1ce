#!/bin/bash
# sanitize.sh memory|races BIN
# Runs the host's cases of tests that were built with sanitizers. Any report fails it.
set -euo pipefail
tests=$2/fp8comm-tests

# run RANKS FILTER
# Sanitizers of older compilers cannot map their shadow memory beside a randomized address space.
run() {
  "$(dirname "$0")/../cmake/mpirun-local" "$1" setarch -R "$tests" --gtest_brief=1 \
    --gtest_filter="$2:*cuda:*nccl"
}

export UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1
export LSAN_OPTIONS="suppressions=$(realpath "$(dirname "$0")/leaks.supp")"
timeout 60 setarch -R "$2/fp8comm-watchdog-tests" --gtest_brief=1
if [[ $1 == memory ]]; then
  run 1 'Local*:-*Huge*'
  run 3 'Ranks*:-*Huge*'
else
  run 1 'LocalUnit*:LocalThreads*:LocalInjected*:Local/UnitLifetimes*:Local/Peer*:Local/Failures*:Local/Soak*:-*CannotRun*'
fi
