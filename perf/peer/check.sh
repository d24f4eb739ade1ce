#!/bin/bash
# check.sh BUILD RESULTS
# Checks peer memory across the visible GPUs, and times it against FP8 and bf16 over NCCL.
# The exit status is 1 if a step failed, and 2 if none could run.
set -uo pipefail

refuse() {
  echo "peer-check: $*" >&2
  exit 2
}

(($# == 2)) || refuse "usage: $0 BUILD_DIR RESULTS_DIR"
bin=$1/bin
results=$2
root=$(dirname "$0")/../..
collectives=all_gather,reduce_scatter,all_reduce
failed=()

# One a line. As in CUDA, CUDA_VISIBLE_DEVICES ends at the first entry that names no GPU.
visible_gpus() {
  local listing entries entry
  listing=$(timeout 60 nvidia-smi -L 2>/dev/null) || return
  if [[ ! -v CUDA_VISIBLE_DEVICES ]]; then
    sed -n 's/^GPU \([0-9]*\):.*/\1/p' <<<"$listing"
    return
  fi
  IFS=', ' read -ra entries <<<"$CUDA_VISIBLE_DEVICES"
  for entry in "${entries[@]}"; do
    [[ -n $entry && ($listing == *"GPU $entry:"* || $listing == *"UUID: $entry"*) ]] || return
    echo "$entry"
  done
}

# launch NAME COMMAND...
# Runs it on every rank. The limit also ends an mpirun that is itself stuck.
launch() {
  echo "== $1"
  timeout --foreground --kill-after 10 "$limit" "$root/cmake/mpirun-local" "$ranks" "${@:2}" \
    </dev/null 2>&1 | tee "$results/$1.txt"
  local status=$?
  case $status in
    0) return ;;
    124) fail "$1" "did not end within $limit s" ;;
    *) fail "$1" "ended with status $status" ;;
  esac
}

# fail NAME WHY
fail() {
  failed+=("$1 $2: see $results/$1.txt")
  return 1
}

# The tests use device 0, so each rank lists the GPUs from its own on. It must still see the
# others, to map their memory.
run_tests() {
  # shellcheck disable=SC2016 # Each rank expands it.
  local rotate='IFS=,; read -ra all <<<"$CUDA_VISIBLE_DEVICES"
    own=$((OMPI_COMM_WORLD_RANK % ${#all[@]}))
    all=("${all[@]:own}" "${all[@]:0:own}")
    CUDA_VISIBLE_DEVICES="${all[*]}" exec "$@"'
  launch tests bash -c "$rotate" rotate "$bin/fp8comm-tests" --gtest_color=no \
    --gtest_filter="$filter" || return
  passed=$(sed -n 's/^\[  PASSED  \] \([0-9]*\) test.*/\1/p' "$results/tests.txt")
  ((passed > 0)) || fail tests "were all skipped, as in a build without CUDA or NCCL"
}

# sweep NAME FLAG...
sweep() {
  rm -f "$results/$1".*.json
  launch "$1" "$bin/fp8comm-perf" --transport nccl --collective $collectives "${sizes[@]}" -T 60 \
    --skip-in-place --overcommit -J "$results/$1.json" "${@:2}"
}

# Ratios appear only where fp8comm-perf gave one itself, which it does not on a shared GPU.
compare() {
  awk '
    /^# [a-z_]+, form / { name = substr($2, 1, length($2) - 1); next }
    $1 !~ /^[0-9]+$/ || $3 != "bfloat16" { next }
    FNR == NR { over_nccl[name, $1] = $6; next }
    !headed++ {
      printf "%-14s %9s %11s %11s %11s %10s %10s\n", "microseconds", "size", "bf16 NCCL",
        "FP8 NCCL", "FP8 peer", "over bf16", "over FP8"
    }
    $1 > 2 ^ 19 { # From 1 MiB, which may have been rounded down to whole rows.
      fp8 = over_nccl[name, $1]
      printf "%-14s %5d MiB %11.1f %11.1f %11.1f %10s %10s\n", name, $1 / 2 ^ 20 + 0.5, $14, fp8, $6,
        $15 == "N/A" ? "N/A" : $15 "x", $15 == "N/A" ? "N/A" : sprintf("%.2fx", fp8 / $6)
    }' "$results/nccl.txt" "$results/peer.txt"
}

verdict() {
  if ((${#failed[@]})); then
    printf 'FAILED: %s\n' "${failed[@]}"
    return 1
  fi
  compare
  echo "PASSED: $passed tests and every result of the sweeps, with $ranks ranks on ${#gpus[@]} GPU(s)."
  if ((${#gpus[@]} == 1)); then
    echo "One GPU shows nothing about NVLink, nor about ordering across GPUs. There is no speed-up"
    echo "to give: here NCCL goes through sockets and peer memory does not."
  fi
}

mapfile -t gpus < <(visible_gpus)
((${#gpus[@]})) || refuse "no GPU is visible, so nothing was checked." \
  "nvidia-smi -L must list one, and CUDA_VISIBLE_DEVICES, if set, must name it."
for program in "$bin/fp8comm-tests" "$bin/fp8comm-perf"; do
  [[ -x $program ]] || refuse "$program is missing: run make build"
done
mkdir -p "$results" || exit 2
rm -f "$results/verdict.txt"

CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${gpus[*]}")
export CUDA_VISIBLE_DEVICES
unset FP8COMM_TRANSPORT
if ((${#gpus[@]} > 1)); then
  ranks=${#gpus[@]}
  limit=290
  filter='Ranks*peer_nccl'
  # As in tests/CMakeLists.txt: these take too long among many ranks.
  ((ranks <= 4)) || filter+=':-*/AllGather.*Chunks*:*.RandomGradientsEqualTheOracle/*'
  sizes=(-b 16K -e 256M -f 4 -n 20)
else
  # Brief, since make test runs the whole suite on one GPU.
  echo "One GPU: 2 ranks share it, briefly. This shows nothing about NVLink."
  ranks=2
  limit=120
  filter='Ranks/Peer.*peer_nccl:-*Stall*'
  sizes=(-b 64K -e 16M -f 16 -n 4)
fi

run_tests
if sweep peer --peer && grep -q 'NOT go wholly by peer memory' "$results/peer.txt"; then
  fail peer "left some calls to NCCL"
fi
sweep nccl

echo "== verdict"
verdict | tee "$results/verdict.txt"
