#!/bin/bash
# bench.sh RESULTS PYTHON [--tiny] [WHICH...]
# Runs the benchmarks of the backend and its clients on one GPU, and keeps the output. One that
# fails does not stop the rest.
#
#   passthrough      the host time that backend "fp8" adds to a call that it passes through
#   ddp              a wire-bound DDP step of 2 ranks
#   frameworks       wire-bound steps of torchtitan and transformers, with only FP8COMM_ENABLE set
#   tp               a wire-bound sequence-parallel feed-forward block of 2 ranks
#   tp-kl            the KL of pretrained models with rounded activations, on the CPU; only if named
#   export           a wire-bound FP8 export of 2 ranks, beside full_tensor() and a cast
#   adamw-step       time and state of an optimizer step
#   adamw-loss       six training runs, side by side
#
# --tiny only tries the scripts, on the CPU.
usual=(passthrough ddp frameworks tp export adamw-step adamw-loss)
others=(tp-kl)
source "$(dirname "$0")/../runner.sh"

# run WHICH STEM
run() {
  case $1 in
    passthrough) within 90 "$here/passthrough.py" "$2.json" ;;
    ddp) on_ranks 90 2 ddp.py "$2.json" ;;
    frameworks) within 180 "$here/framework_steps.py" "$2.json" ;;
    tp) on_ranks 90 2 tp.py "$2.json" ;;
    tp-kl) within 900 "$here/tp_kl.py" "$2.json" ;;
    export) on_ranks 90 2 export.py "$2.json" ;;
    adamw-step) within 90 "$here/adamw_step.py" "$2.json" ;;
    adamw-loss) on_ranks 200 $((${#tiny[@]} ? 2 : 6)) adamw_loss.py "$2.json" ;;
  esac
}

run_chosen
