"""What a saved run remembers of itself, so that it is scored later as its trainer would score it."""

import json
import time
import weakref
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import cast

import torch
import trl
from accelerate.utils import is_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Module

from ..compat.hub import optional_file
from ..compat.wrappers import language_model
from ..models.adapters import method_of
from ..models.load import is_adapter, load_on
from ..models.residuals import MOVED, moved_part
from ..notices import notify
from ..types import Model, Options, PeftModel, Processor
from .models import EarlierAdapter, NoModel, SeparateModel, Source, identity

RECORD, START = "dpo_run.json", "reference/start.weights"
FORMAT = 1
SCORE_SETTINGS = ("beta", "max_length", "truncation_mode", "ld_alpha")
LOSS_SETTINGS = (
    "loss_type", "loss_weights", "label_smoothing", "f_divergence_type", "use_weighting", "simpo_gamma", "dpop_lambda",
    "center_rewards_coefficient", "learning_rate",
)  # fmt: skip
ASK = "Give the model that training started from as `ref_model` (--ref_model)."


@dataclass
class Origin:
    """How a model was loaded."""

    name: str
    dtype: str
    quantization: Options | None = None

    @classmethod
    def of(cls, model: Module, name: str | None = None) -> "Origin":
        base = language_model(model)
        name, quantization = name or base.config.name_or_path or "", getattr(base.config, "quantization_config", None)
        by_us = getattr(quantization, "quant_method", None) == "bitsandbytes"  # Other methods are in the checkpoint.
        place = str(Path(name).resolve()) if name and Path(name).exists() else name
        return cls(
            place, str(base.dtype).removeprefix("torch."), quantization.to_dict() if quantization and by_us else None
        )

    def options(self, device: torch.device | None) -> Options:
        options: Options = {"dtype": self.dtype, "device_map": None}
        if self.quantization:
            from transformers import BitsAndBytesConfig

            options |= {"quantization_config": BitsAndBytesConfig.from_dict(self.quantization), "device_map": device}
        return options


@dataclass
class Run:
    """`kind` says what the reference is: a "model", the policy under its first "adapter", "synced" or "none"."""

    settings: Options
    kind: str
    weights: str  # A hash of the reference's weights; for an adapter, of those that it shares with the policy.
    policy: Origin
    reference: Origin
    start: dict[str, Tensor] = field(default_factory=dict, repr=False)  # Empty if the adapter is simply turned off.
    processor: Processor | None = field(default=None, repr=False)  # In this process; a saved run has it in its folder.
    saved_at: float = 0.0
    moved: dict[str, Tensor] = field(default_factory=dict, repr=False)  # Out of the base, by a start such as CorDA.


# A model that a trainer in this process was given. It is kept beside the model, which has to stay as it was.
_runs: weakref.WeakKeyDictionary[Module, Run] = weakref.WeakKeyDictionary()


def _adapter_shape(policy: Model) -> list[object] | None:
    if not is_peft_model(policy):
        return None
    config = cast(PeftModel, policy).active_peft_config
    return [method_of(config), getattr(config, "r", None), getattr(config, "lora_alpha", None)]


def remember(
    policy: Model, source: Source, args: trl.DPOConfig, ref_model: str | Path | Module | None, processor: Processor
) -> Run:
    """`ref_model` is as the user gave it."""
    origins = Origin.of(policy), Origin.of(source.module, str(ref_model) if isinstance(ref_model, str | Path) else None)
    settings = {name: getattr(args, name) for name in (*SCORE_SETTINGS, *LOSS_SETTINGS) if hasattr(args, name)}
    settings["adapter"] = _adapter_shape(policy)
    if isinstance(source, EarlierAdapter):
        start = {_portable(name, policy): value for name, value in source.start.items()}
        run = Run(settings, "adapter", source.shared_identity(), *origins, start)
    elif isinstance(source, NoModel):
        run = Run(settings, "none", "", *origins)
    else:
        run = Run(settings, "synced" if args.sync_ref_model else "model", identity(source.weights), *origins)
    run.moved, run.processor = moved_part(policy), processor
    _runs[policy] = run
    return run


def _portable(name: str, policy: Model) -> str:
    """An adapter that is loaded again is called "default", whatever it was called before."""
    return ".".join("default" if part == policy.active_adapter else part for part in name.split("."))


def save_run(run: Run, folder: Path) -> None:
    for file, tensors in ((START, run.start), (MOVED, run.moved)):
        if tensors:
            (folder / file).parent.mkdir(exist_ok=True)
            save_file({name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}, folder / file)
    record = {"format": FORMAT, "settings": run.settings, "kind": run.kind, "weights": run.weights}
    record |= {"policy": asdict(run.policy), "reference": asdict(run.reference), "has_start": bool(run.start)}
    record["saved_at"] = time.time()
    (folder / RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")


def read_run(name: str | Path, with_start: bool = True) -> Run | None:
    """None for a model that another trainer saved, or an earlier release."""
    file = optional_file(name, RECORD)
    if file is None:
        return None
    try:
        record = json.loads(file.read_text(encoding="utf-8"))
        policy, reference = (Origin(**record[key]) for key in ("policy", "reference"))
        run = Run(record["settings"], record["kind"], record["weights"], policy, reference)
        has_start, run.saved_at = record["has_start"], record["saved_at"]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise ValueError(f"{file} is damaged. Delete it, and give `ref_model`, `beta` and `max_length`.") from None
    if has_start and with_start:
        if (start := optional_file(name, START)) is None:
            run.kind = "lost"
        else:
            run.start = load_file(start)
    return run


def run_of(model: str | Path | Model) -> Run | None:
    """Of a name, a folder or an instance."""
    if isinstance(model, str | Path):
        is_adapter(model)  # Says so if it is not there.
        return read_run(model)
    if model in _runs:
        return _runs[model]
    name = "" if is_peft_model(model) else model.config.name_or_path
    return read_run(name) if name and Path(name).is_dir() else None


def find_reference(run: Run, policy: Model) -> Source:
    """The reference that the run was trained against, or an error that asks for it."""
    if run.kind == "none":
        return NoModel(policy)
    if run.kind == "synced":
        raise ValueError(f"The run's reference moved with `sync_ref_model`, and is not saved with the model. {ASK}")
    if run.kind == "lost":
        raise ValueError(f"The run started from an adapter, whose weights in {START} are missing. {ASK}")
    if run.kind == "adapter" and is_peft_model(policy):
        names = {_portable(name, policy): name for name, _ in policy.named_parameters()}
        fits = all(
            name in names and policy.get_parameter(names[name]).shape == v.shape for name, v in run.start.items()
        )
        if fits:
            adapter = EarlierAdapter(policy, start={names[name]: value for name, value in run.start.items()})
            if adapter.shared_identity() == run.weights:
                return adapter
        raise ValueError(f"{run.policy.name or 'The base model'} is not as it was when the adapter was trained. {ASK}")
    name = run.reference.name
    if not name:
        raise ValueError(f"The run's reference was built in memory, and cannot be loaded again. {ASK}")
    try:
        source = SeparateModel(load_on(policy.device, name, **run.reference.options(policy.device)), owned=False)
    except OSError:
        raise ValueError(f"The run's reference, {name}, cannot be found. {ASK}") from None
    if identity(source.weights) != run.weights:
        raise ValueError(f"The weights in {name} are not those that the run had as its reference. {ASK}")
    return source


def check_resumed_settings(folder: Path, run: Run) -> None:
    earlier = read_run(folder, with_start=False) if folder.is_dir() else None
    for name, then in earlier.settings.items() if earlier else ():
        now = run.settings.get(name, then)
        if json.loads(json.dumps(now)) == then:
            continue
        if name == "adapter":
            raise ValueError(
                f"{folder} has {_described(then)}, and this trainer has {_described(now)}. Resume with the same "
                "adapter settings, or start a new run."
            )
        if name == "learning_rate":
            notify(f"the run goes on with the learning rate of {folder}, {then}, and not with {now}.")
        else:
            notify(f"the run goes on with `{name}` {now!r}, where {folder} had {then!r}.")


def _described(adapter: list[object] | None) -> str:
    return "an adapter ({}, rank {}, alpha {})".format(*adapter) if adapter else "no adapter"
