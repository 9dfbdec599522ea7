"""What a checkpoint records of its reference, and the checks that make a resumed run the same run."""

import json
from pathlib import Path

from accelerate import DeepSpeedPlugin
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn import Module

from ..parallel.ranks import Ranks
from ..parallel.shards import local_part
from ..types import Options
from .fingerprint import digest, tensor_digests
from .models import SeparateModel, identity
from .scores import Reference

RECORD = "reference.json"
FORMAT = 1


def _weights_file(folder: Path, source: SeparateModel, ranks: Ranks) -> Path:
    sharded = any(local_part(parameter) is not parameter for parameter in source.module.parameters())
    # A folder of its own keeps these apart from the policy's weights, which loaders find by pattern.
    return folder / "reference" / (f"rank{ranks.index}-of-{ranks.size}.weights" if sharded else "whole.weights")


def _config_digests(reference: Reference) -> dict[str, str]:
    return {name: digest(value) for name, value in reference.settings.items()}


def save_reference(folder: Path, reference: Reference, synced: bool, tokens: int, writes: bool) -> None:
    source, ranks = reference.source, reference.ranks
    if synced and isinstance(source, SeparateModel):
        path = _weights_file(folder, source, ranks)
        if writes or path.stem != "whole":
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: shard.detach().to("cpu", copy=True) for name, shard in source.shards().items()}, path)
    if writes:
        record = {
            "format": FORMAT,
            "weights": identity(source.weights),
            "config": _config_digests(reference),
            "synced": synced,
            "ranks": ranks.size,
            "num_tokens": tokens,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RECORD).write_text(json.dumps(record, indent=1))


def read_record(folder: Path, ranks: Ranks) -> Options | None:
    """From whichever rank has it, since ranks need not share a disk. None for a checkpoint of stock TRL."""
    own = (folder / RECORD).read_text() if (folder / RECORD).exists() else None
    text = next((text for text in ranks.gather(own) if text is not None), None)
    try:
        return None if text is None else json.loads(text)
    except json.JSONDecodeError:
        raise ValueError(f"{folder / RECORD} is damaged. Resume from an earlier checkpoint.") from None


def restore_reference(folder: Path, record: Options, reference: Reference, syncing: bool) -> None:
    """Load a synced reference, or make sure that the present one is the checkpoint's."""
    source = reference.source
    if record["synced"]:
        if not (syncing and isinstance(source, SeparateModel)):
            raise ValueError(f"{folder} was trained with a synced reference. Resume it with `sync_ref_model=True`.")
        path = _weights_file(folder, source, reference.ranks)
        if not all(reference.ranks.gather(path.exists())):
            raise ValueError(
                f"{folder} lacks the synced reference for this launch. Resume with {record['ranks']} processes, the "
                "same `ref_sharding`, and the checkpoint's `reference` folder on every machine."
            )
        with safe_open(path, "pt") as file:
            source.update(lambda name, _: file.get_tensor(name))
        return
    if (record["weights"] != identity({})) != reference.exists:
        raise ValueError(
            f"{folder} was trained {'without' if reference.exists else 'with'} a reference, and this trainer is not. "
            "Resume with the same `loss_type`, or start a new run from the checkpoint's weights."
        )
    now = _config_digests(reference)
    changed = [name for name, value in record["config"].items() if now.get(name, value) != value]
    if changed or record["weights"] != identity(source.weights):
        raise ValueError(
            f"{folder} was trained against another reference: its {', '.join(changed) or 'weights'} differ. Build the "
            "trainer from the model that the run started with, in the same dtype, and give the checkpoint only as "
            f"`resume_from_checkpoint`. To change the reference on purpose, delete {RECORD} there and pass `ref_model`."
        )


def check_unrecorded(folder: Path, reference: Reference, policy: Module, implicit: bool, synced: bool) -> None:
    """What can still be told of a checkpoint from stock TRL, once its weights are in the policy."""
    if synced:
        raise ValueError(
            f"{folder} does not hold the reference that `sync_ref_model` had made, so the run cannot go on as it was. "
            "Start a new run from the checkpoint's weights."
        )
    if implicit and tensor_digests(policy.state_dict(keep_vars=True).items()) == reference.source.weights:
        raise ValueError(
            f"`model` has the weights of {folder}, which would make the trained model its own reference. Build the "
            "trainer from the model that the run started with, or pass that one as `ref_model`."
        )


def check_zero_layout(folder: Path, record: Options | None, ranks: Ranks, plugin: DeepSpeedPlugin) -> None:
    """ZeRO's optimizer state is cut for one number of ranks, and plain training cannot read it."""
    steps = sorted(path for path in folder.glob("global_step*") if not path.name.endswith("_universal"))
    if not steps:
        return
    if plugin is None:
        raise ValueError(
            f"{folder} is a DeepSpeed checkpoint, and without DeepSpeed its optimizer state would be lost. Launch with "
            "the same DeepSpeed config, or start a new run from its weights with a `ref_model`."
        )
    saved = record["ranks"] if record else ranks.size
    if saved != ranks.size and not plugin.deepspeed_config.get("checkpoint", {}).get("load_universal"):
        raise ValueError(
            f"{folder} was saved by {saved} processes, and this launch has {ranks.size}. Convert it with\n"
            f"  python -m deepspeed.checkpoint.ds_to_universal --input_folder {steps[-1]} "
            f"--output_folder {steps[-1]}_universal --inject_missing_state\n"
            'and add `"checkpoint": {"load_universal": true}` to the DeepSpeed config. Keep the total batch size.'
        )
