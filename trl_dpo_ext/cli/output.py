"""Keeps `train` from overwriting a model or a run unasked."""

import shutil
from pathlib import Path
from typing import Any

from ..trainers.resuming import checkpoints_in

MODEL_FILES = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "adapter_config.json")


def earlier_files(args: Any, inputs: list[str | None], overwrite: bool) -> list[Path]:
    """What this run is to replace in its output folder. `inputs` are the models that it reads."""
    folder = Path(args.output_dir)
    weights = [path for pattern in MODEL_FILES for path in folder.glob(pattern)]
    read = {Path(name).resolve() for name in inputs if name}
    resuming = str(args.resume_from_checkpoint).lower() not in ("none", "false")
    source = Path(str(args.resume_from_checkpoint)).resolve()
    continues = resuming and (source.name.lower() == "true" or folder.resolve() in (source, source.parent))
    checkpoints = [] if continues else [path for path in checkpoints_in(folder).values() if path.resolve() not in read]
    if not overwrite and folder.resolve() in read:
        raise FileExistsError(
            f"{folder} holds the model to start from. Choose another --output_dir, or add --overwrite_output_dir."
        )
    if not (overwrite or continues) and (weights or checkpoints_in(folder)):
        raise FileExistsError(
            f"{folder} holds a model or a run. Choose another --output_dir, go on with --resume_from_checkpoint true, "
            "or add --overwrite_output_dir."
        )
    # Under a new adapter, the base's own weights have to stay.
    return checkpoints + ([] if folder.resolve() in read else weights)


def remove(paths: list[Path], trainer: Any) -> None:
    for path in paths if trainer.args.should_save else []:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    trainer.accelerator.wait_for_everyone()
