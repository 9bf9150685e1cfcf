#!/bin/bash
#SBATCH --job-name=ppo
#SBATCH --time=01:00:00
#SBATCH --cpus-per-task=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
#
# A training that outlasts the time limit, and survives preemption. From the repository's root:
#
#     sbatch examples/slurm.sh --total-timesteps 50000000
#
# Two minutes before the limit, Slurm sends this script SIGUSR1. The training saves and exits, and the script puts the
# job back in the queue. On preemption or `scancel` the signal is SIGTERM: the training saves too, and whether the job
# runs again is Slurm's decision. A requeued job keeps its id, and so finds its run.
set -u
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}" # another thread count gives other roundings

# The traps only note a signal, since it may come before the training's process id is known.
out_of_time=false signal=0
trap '[ "$signal" = TERM ] || signal=USR1 out_of_time=true' USR1
trap 'signal=TERM' TERM

# In the background, since bash runs no trap while it waits for a command in the foreground.
"${PYTHON:-python}" examples/ppo_sb3.py --out "runs/ppo-$SLURM_JOB_ID" "$@" &
training=$!

# Signal 0 only asks whether the training still runs. A real one is repeated each second, since a process that is just
# starting can miss it. So if your training has a handler of its own and a slow clean-up, make it ignore the repeats.
while kill -"$signal" "$training" 2>/dev/null; do
    sleep 1 &
    wait $! # a signal ends this early; one that came just before it is a second late
done
wait "$training"
status=$?

# A training that failed of its own accord would only fail again.
if $out_of_time && [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
