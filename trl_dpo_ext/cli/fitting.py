"""What `train` and `reward` share: TRL's flags, the launch, the data and the output folder."""

import argparse
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from datasets import Dataset, IterableDataset, load_dataset

from .inputs import DataArguments, load_rows, split_off

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments
    from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments


@dataclass
class OutputArguments:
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


def _refuse_old_recipe(argv: list[str], parser: argparse.ArgumentParser) -> None:
    """Before any option is read: without an old one's effect, the others may contradict each other."""
    import yaml
    from torch.distributed.run import get_args_parser

    from ..compat.trl import flag_names
    from ..legacy import OLD_OPTIONS, refuse_unknown_options

    names = [word.removeprefix("--").partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]
    keys: list[str] = []
    if "--config" in argv:
        config = yaml.safe_load(Path(argv[argv.index("--config") + 1]).read_text(encoding="utf-8"))
        keys += (str(key).replace("-", "_") for key in config) if isinstance(config, dict) else []
    known = {"config", "env", *flag_names(parser), *flag_names(get_args_parser())}
    if OLD_OPTIONS.keys() & set(names) or set(keys) - known:
        refuse_unknown_options(names + keys, known, ValueError)


def _relaunch(command: str, argv: list[str], unknown: list[str], typed: list[str]) -> None:
    """Like `trl dpo`, hand unknown flags to torchrun, and use every GPU. Returns if this process is to train."""
    import torch
    from torch.distributed.run import get_args_parser

    launched, devices = "LOCAL_RANK" in os.environ, torch.accelerator.device_count()
    launcher, strange = get_args_parser().parse_known_args([*unknown, "-m", "trl_dpo_ext"])
    if strange or launcher.training_script != "trl_dpo_ext":
        raise ValueError(
            f"Unknown arguments: {' '.join(unknown)}. See `trl-dpo-ext {command} --help`; accelerate's own flags go "
            f"before `-m` in `accelerate launch -m trl_dpo_ext {command}`."
        )
    if not launched and (unknown or devices > 1):
        left = list(typed)
        own = [word for word in argv if not (left and word == left[0] and left.pop(0))]
        torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={max(devices, 1)}", *unknown]
        os.execv(sys.executable, [sys.executable, *torchrun, "-m", "trl_dpo_ext", command, *own])


@dataclass
class Job:
    """A command's arguments, its data, and the files of an earlier run that it replaces."""

    script: "ScriptArguments"
    args: "TrainingArguments"
    model: "ModelConfig"
    own: Any  # The command's own arguments.
    train_set: Dataset | IterableDataset
    eval_set: Dataset | IterableDataset | None
    old_checkpoints: list[Path]
    old_model: list[Path]

    def trainer_options(self) -> dict[str, Any]:
        import trl

        return {
            "args": self.args,
            "train_dataset": self.train_set,
            "eval_dataset": self.eval_set,
            "quantization_config": trl.get_quantization_config(self.model),
            "peft_config": trl.get_peft_config(self.model),
        }


def read_job(command: str, argv: list[str], config_class: type, own_class: type[OutputArguments]) -> Job:
    import trl
    import yaml

    from . import output

    class Parser(trl.TrlParser):
        def error(self, message: str) -> NoReturn:  # Without the hundred lines of usage.
            raise ValueError(message)

    if argv[-1:] == ["--config"]:
        raise ValueError("--config needs the path of a YAML file.")
    kinds = trl.ScriptArguments, config_class, trl.ModelConfig, trl.DatasetMixtureConfig, DataArguments, own_class
    parser = Parser(kinds, prog=f"trl-dpo-ext {command}")
    try:
        _refuse_old_recipe(argv, parser)
        script, args, model, mixture, own, job, in_config, typed = parser.parse_args_and_config(
            argv, return_remaining_strings=True, separate_remaining_strings=True
        )
    except yaml.YAMLError as error:
        raise ValueError(f"The config is not valid YAML: {error}") from None
    _relaunch(command, argv, in_config + typed, typed)
    if not model.model_name_or_path:
        raise ValueError("Give the model as --model_name_or_path: a Hub id or a folder.")
    old_checkpoints, old_model = output.earlier_files(
        args, [model.model_name_or_path, getattr(job, "ref_model", None)], job.overwrite_output_dir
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
    return Job(script, args, model, job, train_set, eval_set, old_checkpoints, old_model)


def train_and_save(trainer: "Trainer", job: Job) -> None:
    from ..compat.wrappers import keep_flags_from_ddp
    from . import output

    args = job.args
    if job.script.ignore_bias_buffers:
        keep_flags_from_ddp(trainer.model)
    trainer.add_callback(output.RemovesAfterFirstStep(job.old_checkpoints))
    trainer.train(args.resume_from_checkpoint)
    output.remove(job.old_model, args)
    trainer.save_model()
    trainer.save_state()
    if job.eval_set is not None and args.eval_strategy == "no":
        trainer.log_metrics("eval", trainer.evaluate())
    trainer.accelerator.print(f"Saved the model to {args.output_dir}")
    trainer.end()
