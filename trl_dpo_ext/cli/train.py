"""`trl-dpo-ext train`."""

import itertools
import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from datasets import Dataset, IterableDataset, load_dataset

from ..data.rows import read_row
from .inputs import DataArguments, importing, load_rows, split_off

if TYPE_CHECKING:
    from trl import DatasetMixtureConfig, ScriptArguments

SAMPLED_TOKENS = 64


@dataclass
class RunArguments:
    ref_model: str | None = field(
        default=None, metadata={"help": "The reference, if it is not the model or the adapter as it is at the start."}
    )
    sample_prompts: int = field(
        default=0, metadata={"help": "Sample answers to this many prompts during training, into samples.jsonl."}
    )
    overwrite_output_dir: bool = field(
        default=False, metadata={"help": "Replace a model or a run that is in --output_dir, with its checkpoints."}
    )


def _training_split(
    script: "ScriptArguments", mixture: "DatasetMixtureConfig", own: DataArguments, split: str, held_out: bool
) -> Dataset | IterableDataset:
    from trl import get_dataset

    name = (held_out and own.eval_dataset_name) or script.dataset_name
    if mixture.datasets and not (held_out and own.eval_dataset_name):
        if own.columns or own.verdicts or own.chat:
            raise ValueError(
                "--columns, --verdicts and --chat are for --dataset_name, not for a mixture of `datasets`."
            )
        splits = get_dataset(mixture)
        if split not in splits:
            raise ValueError(f"The mixture has no {split!r} split. Set `test_split_size`, or --eval_strategy no.")
        return splits[split]
    if not name:
        raise ValueError("Give the data as --dataset_name: a file, a folder or a Hub id.")
    if held_out and not own.eval_dataset_name and Path(name).is_file():
        raise ValueError("One file has no held-out split. Give --eval_fraction or --eval_dataset_name.")
    if script.dataset_streaming:
        if own.columns or own.verdicts or own.chat or Path(name).is_file():
            raise ValueError("--dataset_streaming is for Hub datasets in a known layout. Leave it out.")
        return load_dataset(name, script.dataset_config, split=split, streaming=True)
    return load_rows(name, split, script.dataset_config, own)


def _relaunch(argv: list[str], unknown: list[str], typed: list[str]) -> None:
    """Like `trl dpo`, hand unknown flags to torchrun, and use every GPU. Returns if this process is to train."""
    import torch
    from torch.distributed.run import get_args_parser

    from ..legacy import OLD_OPTIONS

    launched, devices = "LOCAL_RANK" in os.environ, torch.accelerator.device_count()
    for flag in (word.removeprefix("--").partition("=")[0] for word in unknown if word.startswith("--")):
        if flag in OLD_OPTIONS:
            raise ValueError(f"--{flag} belongs to an older TRL: {OLD_OPTIONS[flag]}.")
    launcher, strange = get_args_parser().parse_known_args([*unknown, "-m", "trl_dpo_ext"])
    if strange or launcher.training_script != "trl_dpo_ext":
        raise ValueError(
            f"Unknown arguments: {' '.join(unknown)}. See `trl-dpo-ext train --help`; accelerate's own flags go before "
            "`-m` in `accelerate launch -m trl_dpo_ext train`."
        )
    if not launched and (unknown or devices > 1):
        left = list(typed)
        own = [word for word in argv if not (left and word == left[0] and left.pop(0))]
        torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={max(devices, 1)}", *unknown]
        os.execv(sys.executable, [sys.executable, *torchrun, "-m", "trl_dpo_ext", "train", *own])


def run(argv: list[str]) -> None:
    with importing():
        import trl
        import yaml

        from ..compat.wrappers import keep_flags_from_ddp
        from ..config import DPOConfig
        from ..metrics.table import SAMPLES_FILE
        from ..sampling import SampleAnswersCallback
        from ..trainers.dpo import DPOTrainer
        from . import output

    class Parser(trl.TrlParser):
        def error(self, message: str) -> NoReturn:  # Without the hundred lines of usage.
            raise ValueError(message)

    if argv[-1:] == ["--config"]:
        raise ValueError("--config needs the path of a YAML file.")
    kinds = trl.ScriptArguments, DPOConfig, trl.ModelConfig, trl.DatasetMixtureConfig, DataArguments, RunArguments
    try:
        script, args, model, mixture, own, job, in_config, typed = Parser(
            kinds, prog="trl-dpo-ext train"
        ).parse_args_and_config(argv, return_remaining_strings=True, separate_remaining_strings=True)
    except yaml.YAMLError as error:
        raise ValueError(f"The config is not valid YAML: {error}") from None
    _relaunch(argv, in_config + typed, typed)
    if not model.model_name_or_path:
        raise ValueError("Give the model as --model_name_or_path: a Hub id or a folder.")
    if job.sample_prompts < 0:
        raise ValueError(f"--sample_prompts is {job.sample_prompts}, but must be 0 or more.")
    old_checkpoints, old_model = output.earlier_files(
        args, [model.model_name_or_path, job.ref_model], job.overwrite_output_dir
    )
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    evaluates = args.eval_strategy != "no" or own.eval_dataset_name or own.eval_fraction is not None
    with args.main_process_first():
        train_set = _training_split(script, mixture, own, script.dataset_train_split, False)
        if own.eval_fraction is not None:
            train_set, eval_set = split_off(train_set, own)
        else:
            eval_set = _training_split(script, mixture, own, script.dataset_test_split, True) if evaluates else None
    trainer = DPOTrainer(
        model.model_name_or_path,
        job.ref_model,
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        quantization_config=trl.get_quantization_config(model),
        peft_config=trl.get_peft_config(model),
    )
    if script.ignore_bias_buffers:
        keep_flags_from_ddp(trainer.model)
    if job.sample_prompts:
        # Those that leave room for an answer.
        room = (args.max_length or math.inf) - SAMPLED_TOKENS
        rows: Dataset = trainer.train_dataset if eval_set is None else trainer.eval_dataset
        prompts = (read_row(row).prompt for row in rows if len(row["prompt_ids"]) < room)
        if not (chosen := list(itertools.islice(prompts, job.sample_prompts))):
            raise ValueError(f"--sample_prompts needs {SAMPLED_TOKENS} tokens after a prompt. Raise --max_length.")
        trainer.add_callback(SampleAnswersCallback(trainer, chosen, max_new_tokens=SAMPLED_TOKENS))
    elif job.overwrite_output_dir:
        old_checkpoints.append(Path(args.output_dir, SAMPLES_FILE))
    trainer.add_callback(output.RemovesAfterFirstStep(old_checkpoints))
    trainer.train(args.resume_from_checkpoint)
    output.remove(old_model, args)
    trainer.save_model()
    trainer.save_state()
    if evaluates and args.eval_strategy == "no":
        trainer.log_metrics("eval", trainer.evaluate())
    trainer.accelerator.print(f"Saved the model to {args.output_dir}")
    trainer.end()
