#!/bin/bash
#SBATCH --job-name=fidfleet --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=32
#
# A fleet for the length of one Slurm job. Its arguments are those of `fidfleet score`:
#
#   FIDFLEET_STORE=/shared/fidfleet sbatch --nodes 4 deploy/slurm.sh --generator dcgan ...
#
# FIDFLEET_WORKER_OPTIONS go to the workers, as in "--allow-generator mine".
set -euo pipefail
: "${FIDFLEET_STORE:?Set it to a folder that every node can reach.}"

host="${FIDFLEET_REDIS_HOST:-$(hostname)}"
port="${FIDFLEET_REDIS_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
password="$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"
export FIDFLEET_BROKER="redis://:$password@$host:$port/0"

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
# Through standard input, so that other users cannot read the password from the process list.
redis-server - >&2 <<<"bind $host
port $port
save \"\"
loglevel warning
requirepass $password" &
for _ in $(seq 50); do
  (exec 3<>"/dev/tcp/$host/$port") 2>/dev/null && break
  sleep 0.2
done

# In Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
if [[ -n "${SLURM_CPUS_PER_TASK:-}" ]]; then
  export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
fi
# The workers wait that long because `score` may hash a large set before any job is open.
# shellcheck disable=SC2086
srun fidfleet worker --exit-when-idle --idle-seconds 1800 ${FIDFLEET_WORKER_OPTIONS:-} >&2 &
fidfleet score "$@"
