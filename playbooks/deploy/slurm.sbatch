#!/bin/bash
# Runs a playbook on whole nodes. Its arguments are those of `clusterctl apply`:
#   sbatch --nodes=4 --gpus-per-node=8 slurm.sbatch playbooks/allreduce.yaml
#SBATCH --job-name=clusterctl
#SBATCH --exclusive
#SBATCH --time=00:30:00
#SBATCH --propagate=NONE

# With exec, Slurm waits for clusterctl to store the run when it ends the job.
exec clusterctl apply "$@"
