# QLoRA on one GPU. It needs PEFT and bitsandbytes.
#   trl-dpo-ext train --config scripts/configs/qlora.yaml --dataset_name pairs.jsonl
model_name_or_path: Qwen/Qwen3-8B
dtype: bfloat16
load_in_4bit: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

eval_fraction: 0.05
max_length: 2048

beta: 0.1
learning_rate: 1.0e-5  # An adapter needs about ten times the rate of full tuning.
lr_scheduler_type: cosine
warmup_steps: 0.1  # A share of the run.
num_train_epochs: 1
per_device_train_batch_size: 16  # The pairs of a step. Passes are cut to fit the memory.

eval_strategy: steps
eval_steps: 0.25
save_steps: 0.25
save_total_limit: 2
output_dir: outputs/qlora
