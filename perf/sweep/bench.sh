#!/bin/bash
# bench.sh BUILD RESULTS PYTHON
# Runs every benchmark of a build, and keeps the output. One that fails does not stop the rest.
set -uo pipefail
bin=$1/bin
results=$2
python=$3
root=$(dirname "$0")/../..
failed=()
# Each figure is named for its transport, so the environment must not choose another.
unset FP8COMM_TRANSPORT

# record NAME COMMAND...
record() {
  echo "== $1"
  "${@:2}" 2>&1 | tee "$results/$1.txt" || failed+=("$1")
}

# sweep NAME RANKS FLAG...
# These sizes are modest, and a virtual machine that gains memory on demand reports too little.
sweep() {
  record "$1" "$root/cmake/mpirun-local" "$2" "$bin/fp8comm-perf" -T 60 --overcommit \
    -J "$results/$1.json" "${@:3}"
}

# large NAME RANKS FLAG...
large() {
  sweep "$1" "$2" --transport nccl -b 256M -e 256M -w 0 --skip-in-place "${@:3}"
}

mkdir -p "$results" || exit
rm -f "$results/sweep.json" "$results/steps.svg"
record kernels "$bin/fp8comm-bench-kernels"
record copies "$bin/fp8comm-bench-copies"
record growth "$bin/fp8comm-bench-growth"
record plans "$bin/fp8comm-bench-plans"
record cat "$python" "$root/perf/bench/cat.py"
record accuracy "$python" "$root/perf/sweep/accuracy.py" "$bin/fp8comm-perf" "$results"
fetch='import huggingface_hub as hub, sys; hub.hf_hub_download(sys.argv[1], "model.safetensors")'
if timeout 600 "$python" -c "$fetch" openai-community/gpt2 2>/dev/null; then
  GLOO_SOCKET_IFNAME=lo record gpt2 timeout 600 "$python" -m torch.distributed.run --standalone \
    --local-addr 127.0.0.1 --nproc-per-node 2 "$root/plugin/examples/gather_checkpoint.py" \
    openai-community/gpt2 --device cpu
else
  echo "GPT-2 could not be downloaded, and is left out."
fi
# A build without CUDA has no such program.
if [[ -e $bin/fp8comm-bench-costs ]] && nvidia-smi -L >/dev/null 2>&1; then
  record sums "$bin/fp8comm-bench-sums"
  record costs "$bin/fp8comm-bench-costs"
  record peer "$bin/fp8comm-bench-peer"
  # All ranks on one GPU are wire-bound, whatever else the machine has.
  gpus=${CUDA_VISIBLE_DEVICES:-0}
  export CUDA_VISIBLE_DEVICES=${gpus%%,*}
  unset NCCL_NCHANNELS_PER_NET_PEER NCCL_P2P_NET_CHUNKSIZE
  for ranks in 2 4; do
    large "gather-$ranks-ranks" $ranks -n 8
    large "sums-$ranks-ranks" $ranks --collective reduce_scatter,all_reduce -n 4
    large "sums-fp32-$ranks-ranks" $ranks --collective reduce_scatter -d float -n 4
  done
  capability=$(nvidia-smi -i "$CUDA_VISIBLE_DEVICES" --query-gpu=compute_cap --format=csv,noheader)
  if [[ ${capability%.*} -ge 9 ]]; then
    sweep nccl-fp8-8-ranks 8 --transport nccl --collective all_reduce --baseline fp8 \
      -b 2M -e 2M -n 1 -w 0 --skip-in-place
  else
    echo "NCCL sums FP8 only from compute capability 9.0, so its error is left out."
  fi
  sweep sweep 2 --transport nccl -b 4K -e 64M -f 4 -n 12
  "$root/perf/fsdp/bench.sh" "$results" "$python" || failed+=(fsdp)
  "$root/perf/clients/bench.sh" "$results" "$python" || failed+=(clients)
  FP8COMM_BUILD_DIR=$1 "$root/perf/emulator/bench.sh" "$results" "$python" || failed+=(emulator)
  "$python" "$root/perf/plot_steps.py" "$results" || failed+=(steps)
else
  echo "No GPU, or no CUDA in this build: launch counts, peer memory, wire-bound collectives," \
    "FSDP, the other clients and the emulated machines are left out."
  sweep sweep 2 --transport mpi -b 4K -e 64M -f 4
fi
"$python" "$root/perf/plot.py" "$results/sweep.json" || failed+=(plot)

if ((${#failed[@]})); then
  echo "bench: failed: ${failed[*]}" >&2
  exit 1
fi
echo "The results are in $results."
