"""Keeps a command from overwriting a model or a run unasked."""

import re
import shutil
from pathlib import Path

import trl
from transformers import TrainerCallback, TrainerState

from ..metrics.table import SAMPLES_FILE
from ..models.load import base_of, is_adapter
from ..trainers.resuming import checkpoints_in

# The names that transformers and PEFT give, and not a user's copies of them.
_MODEL_FILE = re.compile(
    r"((adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json)"
)


def earlier_files(args: trl.DPOConfig, inputs: list[str | None], overwrite: bool) -> tuple[list[Path], list[Path]]:
    """The checkpoints and the model that this run is to replace in its output folder. It reads the models `inputs`."""
    folder, names = Path(args.output_dir), [name for name in inputs if name]
    read = {Path(name).resolve() for name in [*names, *(base_of(name) for name in names if is_adapter(name))] if name}
    checkpoints, weights = (
        list(checkpoints_in(folder).values()),
        [p for p in folder.glob("*") if _MODEL_FILE.fullmatch(p.name)],
    )
    if any(path.resolve() in read for path in checkpoints):
        raise FileExistsError(
            f"The run starts from a checkpoint in {folder}, and would replace it. Choose another --output_dir."
        )
    if not overwrite and folder.resolve() in read:
        raise FileExistsError(
            f"{folder} holds the model to start from. Choose another --output_dir, or add --overwrite_output_dir."
        )
    source = Path(str(args.resume_from_checkpoint))
    continues = source.name.lower() == "true" or folder.resolve() in (source.resolve(), source.resolve().parent)
    continues = continues and str(args.resume_from_checkpoint).lower() not in ("none", "false")
    others = [folder / name for name in ("README.md", "config.json", SAMPLES_FILE) if (folder / name).exists()]
    if not (overwrite or continues) and (found := [*weights, *checkpoints, *others]):
        raise FileExistsError(
            f"{folder} holds a model or a run, with {found[0].name}. Choose another --output_dir, go on with "
            "--resume_from_checkpoint true, or add --overwrite_output_dir."
        )
    # Under a new adapter, the base's own weights have to stay.
    return [] if continues else checkpoints, [] if folder.resolve() in read else weights


def remove(paths: list[Path], args: trl.DPOConfig) -> None:
    for path in paths if args.should_save else []:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class RemovesAfterFirstStep(TrainerCallback):
    """An earlier run's files go once the new one is seen to work, and before its first checkpoint."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def on_step_end(self, args: trl.DPOConfig, state: TrainerState, control: object, **_: object) -> None:
        remove(self.paths, args)
        self.paths = []
