"""`trl-dpo-ext reward`."""

from .fitting import OutputArguments, read_job, train_and_save
from .inputs import importing


def run(argv: list[str]) -> None:
    with importing():
        from ..config import RewardConfig
        from ..trainers.reward import RewardTrainer

    job = read_job("reward", argv, RewardConfig, OutputArguments)
    job.model.lora_task_type = "SEQ_CLS"
    train_and_save(RewardTrainer(job.model.model_name_or_path, **job.trainer_options()), job)
