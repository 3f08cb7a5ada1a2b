#!/usr/bin/env bash
# From the checkout, in an environment with syncnorm:
#   sbatch launch/slurm.sh examples/train.py --checkpoint FILE
# When a node fails, Slurm puts the job back in the queue, and the script resumes from its checkpoint.
#SBATCH --job-name=syncnorm
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
set -euo pipefail

# One torchrun per node starts that node's ranks. They meet on the first node.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID
export RENDEZVOUS=$first_node:$((20000 + SLURM_JOB_ID % 10000))

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" launch/multi_node.sh "$@"
