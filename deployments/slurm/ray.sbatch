#!/usr/bin/env bash
# Starts Ray on every node of an allocation, runs one fvflow command on it, and exits with that command's status:
#
#   sbatch --nodes 4 --gpus-per-node 8 deployments/slurm/ray.sbatch run deployments/configs/wan2.1-t2v-1.3b-cluster.yaml
#
# Submit it from an environment that has fastvideo-flows, on a disk that the nodes share. Training takes as many
# nodes as `nnodes` says. When the job is preempted or nears its time limit, it saves its work and requeues itself.
#SBATCH --job-name=fvflow
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
  echo "error: $2" >&2
  exit "$1"
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail 2 "This script needs an allocation. Submit it with sbatch."
(($#)) || fail 2 "Give an fvflow command after the script's name, such as: run CONFIG.yaml"
fvflow=$(command -v fvflow) || fail 2 "fvflow is not on PATH. Activate its environment before sbatch."
bin=$(dirname "$(realpath "$fvflow")")

address_of() { "$bin/python" -Pc 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$1"; }

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_ADDRESS="$(address_of "${nodes[0]}"):$port"
# The token keeps the cluster's other users out. srun hands it on in the environment, so it is in no file or argument.
RAY_AUTH_TOKEN=$("$bin/python" -Pc 'import secrets; print(secrets.token_hex(32))')
export RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# With its statistics off, Ray still reports that they are off.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
# Ray would set 30% of the memory aside for objects, and deny it to the models.
export RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=${RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES:-$((1 << 30))}

# Ray's head asks cloud metadata addresses where it is, unless HOME has this file. Its actors keep the real caches.
scratch=$(mktemp -d /tmp/fvr.XXXXXX)
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
private_home=(
  "HOME=$scratch"
  "XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}"
  "PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}"
  "AWS_CONFIG_FILE=${AWS_CONFIG_FILE:-$HOME/.aws/config}"
  "AWS_SHARED_CREDENTIALS_FILE=${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}"
)

started=()
awaited=
signal=

# shellcheck disable=SC2317,SC2329 # the traps call these
{
  # Only the command is told, once. It needs Ray to save its work, so Ray is ended after it.
  stop() {
    [[ -z $signal ]] || return 0
    # A short job gets the warning as it starts, and would requeue itself for ever.
    [[ $1 == USR1 ]] && job_has 'TimeLimit=00:(0[0-9]|1[0-4]):' && ! is_preempted && return 0
    signal=$1
    [[ -z $awaited ]] || kill "$awaited" 2>/dev/null || true
  }

  job_has() { [[ $(scontrol show job "$SLURM_JOB_ID") =~ $1 ]]; }

  # In its grace time Slurm signals the steps, which hold Ray and the ranks, and perhaps not this script.
  is_preempted() { job_has 'PreemptTime=[0-9]'; }

  # scancel sends SIGTERM too, but then the job is no longer running.
  should_resume() { { [[ $signal == USR1 || $signal == TERM ]] || is_preempted; } && job_has JobState=RUNNING; }

  clean_up() {
    local status=$?
    trap '' USR1 TERM INT
    kill "${started[@]}" 2>/dev/null || true
    wait
    rm -rf "$scratch"
    if ((status)) && should_resume; then
      echo "Requeueing job $SLURM_JOB_ID, which will resume." >&2
      scontrol requeue "$SLURM_JOB_ID"
    fi
  }
}
trap 'stop USR1' USR1
trap 'stop TERM' TERM
trap 'stop INT' INT
trap clean_up EXIT

# Everything runs in a session of its own, so that a signal to this script's process group reaches only the traps.
await() {
  setsid "$@" &
  awaited=$!
  [[ -z $signal ]] || kill "$awaited"
  while kill -0 "$awaited" 2>/dev/null; do
    wait "$awaited" || true # a signal ends the wait early
  done
  wait "$awaited"
}

on_node() {
  setsid srun --nodes=1 --ntasks=1 --whole --nodelist="$1" "${@:2}" --block --node-ip-address="$(address_of "$1")" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 >&2 &
  started+=($!)
}

# Ray opens its temporary folder to every user, so on each node that lies within one that only we can enter.
# shellcheck disable=SC2016 # the node's shell expands it
with_private_scratch=(bash -c '
  mkdir -m 700 "$0" 2>/dev/null
  [[ -O $0 && ! -L $0 ]] && exec "$@"
  echo "error: Cannot create $0 on $HOSTNAME." >&2
  exit 1
' "$scratch")

on_node "${nodes[0]}" env "${private_home[@]}" "$bin/ray" start --head --port="$port" --include-dashboard=false \
  --temp-dir="$scratch/ray"
for node in "${nodes[@]:1}"; do
  on_node "$node" "${with_private_scratch[@]}" "$bin/ray" start --address="$RAY_ADDRESS"
done

# fvflow sizes its pool from the nodes that it finds, so all of them must have joined.
await timeout "${FVFLOW_RAY_WAIT_SECONDS:-600}" "$bin/python" -Pc '
import logging, sys, time
import ray

ray.init(logging_level=logging.ERROR)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
' "${#nodes[@]}" || [[ -n $signal ]] || fail 1 "Ray did not start on all ${#nodes[@]} nodes. See the messages above."
[[ -z $signal ]] || exit 130
echo "Ray is up on ${#nodes[@]} nodes at $RAY_ADDRESS." >&2

await "$fvflow" "$@"
