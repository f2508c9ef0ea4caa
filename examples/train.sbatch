#!/bin/bash
# sbatch examples/train.sbatch examples/own-loop.yaml
# It saves before each time limit and on preemption, and requeues itself until the job is finished.
# Add what your site needs, such as --partition, --account and --gpus-per-node.
#SBATCH --job-name=stepsafe
#SBATCH --time=4:00:00
#SBATCH --ntasks=1
#SBATCH --requeue
# A requeued job would otherwise overwrite its log.
#SBATCH --open-mode=append

# With more tasks, each is one rank of the job.
srun --kill-on-bad-exit stepsafe run "$@"
