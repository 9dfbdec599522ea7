# Full tuning on eight GPUs, with policy and reference sharded. It needs DeepSpeed.
#   accelerate launch --config_file scripts/accelerate/zero3.yaml \
#     -m trl_dpo_ext train --config scripts/configs/full_zero3.yaml --dataset_name pairs.jsonl
model_name_or_path: allenai/Olmo-3-7B-Instruct
dtype: bfloat16

eval_fraction: 0.05
max_length: 4096

beta: 0.1
learning_rate: 5.0e-7
lr_scheduler_type: cosine
warmup_steps: 0.1  # A share of the run.
num_train_epochs: 1
per_device_train_batch_size: 16  # So 128 pairs a step. Passes are cut to fit the memory.

eval_strategy: steps
eval_steps: 0.25
save_steps: 0.25
save_total_limit: 2
output_dir: outputs/full
