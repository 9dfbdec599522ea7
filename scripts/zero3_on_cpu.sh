#!/usr/bin/env bash
# Trains under real ZeRO-3 on two CPU processes. Arguments go to `trl-dpo-ext train`.
set -euo pipefail
. "$(dirname "$0")/environment.sh" deepspeed
export CUDA_VISIBLE_DEVICES="" GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
exec accelerate launch --config_file scripts/accelerate/zero3.yaml --num_processes 2 --mixed_precision no \
  --main_process_ip 127.0.0.1 -m trl_dpo_ext train \
  --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name scripts/data \
  --use_cpu --ddp_backend gloo --bf16 false --per_device_train_batch_size 4 --learning_rate 1e-5 \
  --max_steps 3 --logging_steps 1 --save_strategy no --output_dir outputs/zero3 --overwrite_output_dir "$@"
