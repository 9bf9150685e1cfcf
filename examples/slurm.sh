#!/bin/bash
#SBATCH --job-name=ppo
#SBATCH --time=01:00:00
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# A training that outlasts the time limit, and survives preemption. From the repository's root:
#
#     sbatch examples/slurm.sh --total-timesteps 50000000
#
# Two minutes before the limit, Slurm sends the training SIGUSR1, and on preemption or `scancel` SIGTERM. It saves and
# exits. Unless it was cancelled, the job goes back in the queue. It keeps its id, and so finds its run.
set -u
cpus="${SLURM_CPUS_PER_TASK:-1}"
export OMP_NUM_THREADS="$cpus" # another thread count gives other roundings

# In a job array, one task's SLURM_JOB_ID also stands for the whole array.
job="$SLURM_JOB_ID"
[ -n "${SLURM_ARRAY_TASK_ID:-}" ] && job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"

# Outlive the training: when this script ends, Slurm kills what is left of the job.
trap : TERM USR1

# `srun` makes the training a job step. Only steps get the SIGTERM with which a preemption's GraceTime begins.
srun --cpus-per-task="$cpus" "${PYTHON:-python}" examples/ppo_sb3.py --out "runs/ppo-$SLURM_JOB_ID" "$@"
status=$?

ended_by() { [ "$status" -eq $((128 + $(kill -l "$1"))) ]; }
job_shows() { [[ "$(scontrol show job "$job")" =~ $1 ]]; }

# Slurm takes a job that ends within its GraceTime for failed, and does not requeue it. A job that no longer runs was
# cancelled or requeued already, and a training that failed of its own accord would only fail again.
if ended_by USR1 || { ended_by TERM && job_shows 'PreemptTime=[0-9]'; }; then
    job_shows JobState=RUNNING && exec scontrol requeue "$job"
fi
exit "$status"
