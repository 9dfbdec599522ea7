"""`trl-dpo-ext train`."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset

from ..data.rows import read_row
from .fitting import OutputArguments, read_job, train_and_save
from .inputs import importing

SAMPLED_TOKENS = 64


@dataclass
class TrainArguments(OutputArguments):
    ref_model: str | None = field(
        default=None, metadata={"help": "The reference, if it is not the model or the adapter as it is at the start."}
    )
    sample_prompts: int = field(
        default=0, metadata={"help": "Sample answers to this many prompts during training, into samples.jsonl."}
    )

    def __post_init__(self) -> None:
        if self.sample_prompts < 0:
            raise ValueError(f"--sample_prompts is {self.sample_prompts}, but must be 0 or more.")


def run(argv: list[str]) -> None:
    with importing():
        from ..config import DPOConfig
        from ..metrics.table import SAMPLES_FILE
        from ..sampling.callback import SampleAnswersCallback
        from ..trainers.dpo import DPOTrainer

    job = read_job("train", argv, DPOConfig, TrainArguments)
    trainer = DPOTrainer(job.model.model_name_or_path, job.own.ref_model, **job.trainer_options())
    if job.own.sample_prompts:
        # Those that leave room for an answer.
        room = (job.args.max_length or math.inf) - SAMPLED_TOKENS
        rows: Dataset = trainer.train_dataset if job.eval_set is None else trainer.eval_dataset
        prompts = (read_row(row).prompt for row in rows if len(row["prompt_ids"]) < room)
        if not (chosen := list(itertools.islice(prompts, job.own.sample_prompts))):
            raise ValueError(f"--sample_prompts needs {SAMPLED_TOKENS} tokens after a prompt. Raise --max_length.")
        trainer.add_callback(SampleAnswersCallback(trainer, chosen, max_new_tokens=SAMPLED_TOKENS))
    elif job.own.overwrite_output_dir:
        job.old_checkpoints.append(Path(job.args.output_dir, SAMPLES_FILE))
    train_and_save(trainer, job)
