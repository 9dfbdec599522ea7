"""What differs between the supported releases of transformers and TRL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from transformers import TrainingArguments

# Before transformers 5.23, the option had only its older name.
KNOWS_ACTIVATION_CHECKPOINTING = hasattr(TrainingArguments, "activation_checkpointing")

# Earlier code of these types does not hand its attention or convolutions to the tree.
_REWRITTEN = ("codegen", "gptj", "lfm2", "lfm2_moe", "moshi")
NEED_AN_UPGRADE = _REWRITTEN if Version(transformers.__version__) < Version("5.27") else ()


@dataclass
class BothCheckpointingNames:
    """A config's two names for one option, both unset by default whatever the releases."""

    activation_checkpointing: bool | None = field(
        default=None, metadata={"help": "Recompute every layer, or none. By default, as many as the memory requires."}
    )
    gradient_checkpointing: bool | None = field(
        default=None, metadata={"help": "The older name of `activation_checkpointing`."}
    )


def checkpointing_of(args: TrainingArguments) -> bool | str | None:
    own = getattr(args, "activation_checkpointing", None)
    return args.gradient_checkpointing if own is None else own


def set_checkpointing(args: TrainingArguments, value: bool | str | None) -> None:
    """Under the name that `Trainer` reads."""
    args.activation_checkpointing = value
    if not KNOWS_ACTIVATION_CHECKPOINTING:
        args.gradient_checkpointing = value


def load_first_adapter(model: Any, checkpoint: Path) -> None:
    """Older releases of `Trainer` pass it over if the checkpoint has another adapter too, as TRL's reference is."""
    if (checkpoint / "adapter_config.json").exists() and any(checkpoint.glob("*/adapter_config.json")):
        model.load_adapter(str(checkpoint), "default", is_trainable=model.active_adapter == "default")
