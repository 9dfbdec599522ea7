#!/usr/bin/env bash
# From the checkout, with the package installed:  sbatch scripts/train.slurm --config run.yaml
#SBATCH --job-name=dpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=12:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# One launcher on each node. SLURM_NODEID differs between nodes, so the inner shell expands it.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launcher \
  --config_file "${ACCELERATE_CONFIG:-scripts/accelerate/zero3.yaml}" \
  --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$head" --main_process_port "$((20000 + SLURM_JOB_ID % 20000))" \
  -m trl_dpo_ext train "$@"
