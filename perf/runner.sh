# Sourced by the bench.sh of each folder of Python benchmarks, with its arguments:
#   RESULTS PYTHON [--tiny] [WHICH...]
# That script first sets `usual`, the benchmarks to run if none is named, and may set `others`,
# those that run only if named, and `switches`, further flags that it finds in `given`.
# Then it defines `run WHICH STEM`, and calls run_chosen.
set -uo pipefail

refuse() {
  echo "bench: $1; usage: $0 RESULTS PYTHON [--tiny] ${switches:+[${switches[*]}] }[WHICH...]" >&2
  exit 2
}

# among WORD CANDIDATE...
among() {
  local candidate
  for candidate in "${@:2}"; do
    [[ $1 == "$candidate" ]] && return
  done
  return 1
}

(($# >= 2)) || refuse "RESULTS or PYTHON is missing"
results=$1
python=$2
here=$(cd "$(dirname "$0")" && pwd)
known=("${usual[@]}" "${others[@]}")
chosen=() tiny=() given=()
for word in "${@:3}"; do
  if [[ $word == --tiny ]]; then
    tiny=(--tiny)
  elif among "$word" "${switches[@]}"; then
    given+=("$word")
  elif among "$word" "${known[@]}"; then
    chosen+=("$word")
  else
    refuse "'$word' is none of ${known[*]}"
  fi
done
((${#chosen[@]})) || chosen=("${usual[@]}")

# All ranks on one GPU are wire-bound, whatever else the machine has.
gpus=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
# Users do not set these.
unset NCCL_NCHANNELS_PER_NET_PEER NCCL_P2P_NET_CHUNKSIZE
export PYTHONPATH=$here/../../plugin/examples:$here/../fsdp${PYTHONPATH:+:$PYTHONPATH}

# within SECONDS ARGUMENT...
within() {
  timeout --foreground --verbose --kill-after 35 "$1" "$python" "${@:2}" "${tiny[@]}"
}

# on_ranks SECONDS RANKS SCRIPT ARGUMENT...
on_ranks() {
  within "$1" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$2" \
    "$here/$3" "${@:4}"
}

# Keeps each one's output. One that fails does not stop the rest.
run_chosen() {
  local which name failed=()
  mkdir -p "$results" || exit
  for which in "${chosen[@]}"; do
    name=${here##*/}-$which
    rm -f "$results/$name".{json,jsonl,svg,trace.json.gz}
    SECONDS=0
    echo "== $name"
    run "$which" "$results/$name" 2>&1 | tee "$results/$name.txt" || failed+=("$which")
    echo "$name took $SECONDS s."
  done
  if ((${#failed[@]})); then
    echo "bench: failed: ${failed[*]}" >&2
    exit 1
  fi
}
