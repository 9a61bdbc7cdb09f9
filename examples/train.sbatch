#!/bin/bash
# One training on 16 GPUs:  sbatch examples/train.sbatch analysis.toml RUN
# Submit it from a shell in which `skysieve` is found. If the time runs out, submit it again.
#SBATCH --job-name=skysieve
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
set -euo pipefail

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" skysieve run "$1" --out "$2"
