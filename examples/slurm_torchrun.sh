#!/bin/bash
#SBATCH --job-name=ppo
#SBATCH --time=01:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#
# slurm.sh for a job of several ranks: one torchrun on each node, and a rank for each CPU. From the repository's root:
#
#     sbatch examples/slurm_torchrun.sh --iterations 1000000
#
# torchrun dies on SIGUSR1 and leaves its ranks behind, but it passes SIGTERM on to them. So Slurm's warning goes to
# this script alone, by the `B:` above, and the script turns it into a SIGTERM.
set -u
cpus="${SLURM_CPUS_PER_TASK:-1}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=100 # the seconds for two steps and a save; an older torchrun allows 30
port="${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" # jobs that share a node must not share a port

# In a job array, one task's SLURM_JOB_ID also stands for the whole array.
job="$SLURM_JOB_ID"
[ -n "${SLURM_ARRAY_TASK_ID:-}" ] && job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"

out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$job"' USR1 # it signals the job's steps, and cancels nothing
trap : TERM # outlive the training: when this script ends, Slurm kills what is left of the job

srun --cpus-per-task="$cpus" torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$cpus" \
    --rdzv-backend c10d --rdzv-endpoint "$SLURMD_NODENAME:$port" --rdzv-id "$SLURM_JOB_ID" \
    examples/ppo_torchrun.py --location "runs/ppo-$SLURM_JOB_ID" "$@" &
step=$!

# A trap runs only while the script is in `wait`, and ends that early.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

job_shows() { [[ "$(scontrol show job "$job")" =~ $1 ]]; }

# torchrun exits with 1 after a signal, as it does after a failure. So only the warning, or Slurm, can tell them apart.
if [ "$status" -ne 0 ] && { $out_of_time || job_shows 'PreemptTime=[0-9]'; }; then
    job_shows JobState=RUNNING && exec scontrol requeue "$job"
fi
exit "$status"
