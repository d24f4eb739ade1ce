#!/bin/bash
# bench.sh RESULTS PYTHON [--tiny] [--cprofile] [WHICH...]
# Runs the FSDP benchmarks on one GPU, and keeps the output. One that fails does not stop the rest.
#
#   unshard          host time, GPU time and launches of an unshard; --cprofile adds a profile
#   step-2, step-4   time and peak memory of a wire-bound step of 2 or 4 ranks
#   step-defaults    the time of 2 ranks with NCCL's default settings
#   loss             ten training runs in turn, over NCCL; only if named
#   loss-gloo        the same runs, five at a time, over Gloo
#
# --tiny only tries the scripts, on the CPU.
set -uo pipefail

refuse() {
  echo "bench: $1; usage: $0 RESULTS PYTHON [--tiny] [--cprofile] [WHICH...]" >&2
  exit 2
}

(($# >= 2)) || refuse "RESULTS or PYTHON is missing"
results=$1
python=$2
here=$(dirname "$0")
all=(unshard step-2 step-4 step-defaults loss-gloo)
chosen=() tiny=() cprofile=() failed=()
for word in "${@:3}"; do
  case $word in
    --tiny) tiny=(--tiny) ;;
    --cprofile) cprofile=(--cprofile) ;;
    unshard | step-2 | step-4 | step-defaults | loss | loss-gloo) chosen+=("$word") ;;
    *) refuse "'$word' is none of ${all[*]} loss" ;;
  esac
done
((${#chosen[@]})) || chosen=("${all[@]}")

# All ranks on one GPU are wire-bound, whatever else the machine has.
gpus=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
export PYTHONPATH=$here/../../plugin/examples${PYTHONPATH:+:$PYTHONPATH}

# within SECONDS ARGUMENT...
within() {
  timeout --foreground --verbose --kill-after 35 "$1" "$python" "${@:2}" "${tiny[@]}"
}

# on_ranks SECONDS RANKS SCRIPT ARGUMENT...
on_ranks() {
  within "$1" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$2" \
    "$here/$3" "${@:4}"
}

# losses STEM RANKS FLAG...
# The runs that finished are judged even if others did not.
losses() {
  local status=0
  on_ranks 200 "$2" loss.py "$1.jsonl" "${@:3}" || status=1
  "$python" "$here/curves.py" "$1.jsonl" && return $status
}

# run WHICH STEM
run() {
  case $1 in
    unshard) within 90 "$here/unshard.py" "$2.json" "${cprofile[@]}" ;;
    step-2) on_ranks 90 2 step.py "$2.json" ;;
    step-4) on_ranks 90 4 step.py "$2.json" --depths 1 ;;
    step-defaults) on_ranks 90 2 step.py "$2.json" --depths 0 --nccl-defaults ;;
    loss) losses "$2" 2 ;;
    loss-gloo) losses "$2" 10 --gloo ;;
  esac
}

mkdir -p "$results" || exit
for which in "${chosen[@]}"; do
  stem=$results/fsdp-$which
  rm -f "$stem".{json,jsonl,svg,trace.json.gz}
  SECONDS=0
  echo "== fsdp-$which"
  run "$which" "$stem" 2>&1 | tee "$stem.txt" || failed+=("$which")
  echo "fsdp-$which took $SECONDS s."
done

if ((${#failed[@]})); then
  echo "bench: failed: ${failed[*]}" >&2
  exit 1
fi
