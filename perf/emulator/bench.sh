#!/bin/bash
# bench.sh RESULTS PYTHON [--tiny] [WHICH...]
# Runs the emulated machines on one GPU, and keeps the output. It takes the emulator from the C++
# build in FP8COMM_BUILD_DIR, by default build/cpp.
#
#   loopback-2, loopback-4   real wire-bound timings of 2 or 4 ranks, for the next one to predict
#   machines                 the emulator's checks, the speed-ups on each machine, and their plot
#
# --tiny only tries the scripts, on the CPU.
usual=(loopback-2 loopback-4 machines)
others=()
switches=()
source "$(dirname "$0")/../runner.sh"

# machines STEM
machines() {
  local status=0 preload= real=("$results"/emulator-loopback-?.json)
  [[ -e $real ]] || { echo "There is no real run to predict in $results." && real=(); }
  ((${#tiny[@]})) || preload=${FP8COMM_BUILD_DIR:-$here/../../build/cpp}/lib/libfp8comm_emulator.so
  LD_PRELOAD=$preload within 300 "$here/emulated.py" "$1.json" --loopback "${real[@]}" || status=1
  ((${#tiny[@]})) || "$python" "$here/plot_machines.py" "$1.json" || status=1
  return $status
}

# run WHICH STEM
run() {
  case $1 in
    loopback-*) on_ranks 90 "${1#*-}" loopback.py "$2.json" ;;
    machines) machines "$2" ;;
  esac
}

run_chosen
