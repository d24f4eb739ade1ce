#!/bin/bash
# bench.sh RESULTS PYTHON [--tiny] [--cprofile] [WHICH...]
# Runs the FSDP benchmarks on one GPU, and keeps the output. One that fails does not stop the rest.
#
#   unshard          host time, GPU time and launches of an unshard; --cprofile adds a profile
#   matmuls          forward and backward of a block with keep_fp8, its casts and its errors
#   step-2, step-4   time and peak memory of a wire-bound step of 2 or 4 ranks
#   hsdp             time of a wire-bound HSDP step of 2 replicas
#   forecast         what `fp8comm bench` forecasts for wire-bound ranks, beside their real steps
#   loss             ten training runs of a minute or more each; only if named
#   pretrained       the KL and the bytes of pretrained models, on the CPU; only if named
#   fine-tune        the saved weights of a short fine-tune, on the CPU; only if named
#
# --tiny only tries the scripts, on the CPU.
usual=(unshard matmuls step-2 step-4 hsdp forecast)
others=(loss pretrained fine-tune)
switches=(--cprofile)
source "$(dirname "$0")/../runner.sh"

# losses STEM
# The runs that finished are judged even if others did not.
losses() {
  local status=0
  within 3600 "$here/loss.py" "$1.jsonl" || status=1
  "$python" "$here/curves.py" "$1.jsonl" && return $status
}

# run WHICH STEM
run() {
  case $1 in
    unshard) within 90 "$here/unshard.py" "$2.json" "${given[@]}" ;;
    matmuls) within 400 "$here/matmuls.py" "$2.json" ;;
    step-2) on_ranks 200 2 step.py "$2.json" ;;
    step-4) on_ranks 200 4 step.py "$2.json" --depths 0 ;;
    hsdp) on_ranks 200 2 step.py "$2.json" --replicate ;;
    forecast) on_ranks 200 2 forecast.py "$2.json" ;;
    loss) losses "$2" ;;
    pretrained) on_ranks 3600 2 pretrained_kl.py "$2.json" ;;
    fine-tune) on_ranks 3600 2 fine_tune.py "$2.json" ;;
  esac
}

run_chosen
