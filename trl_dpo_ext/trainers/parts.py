"""Builds a trainer's collaborators, once TRL has set up its model and tokenizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from torch.nn import Module
from transformers import Trainer, TrainingArguments

from ..compat.patch import attributes
from ..compat.releases import checkpointing_of
from ..compat.trl import has_images
from ..config import AS_NEEDED, option
from ..data.pictures import ImageTokens
from ..data.tokenize import tokenizer_of
from ..engine.casts import RandomCasts
from ..engine.choices import build_scorer, use_tree, why_shape_matters
from ..engine.fusing import Fuser
from ..engine.scorer import Scorer
from ..models.adapters import starts_at_random
from ..models.dropout import dropout_rates
from ..models.families import image_tokens
from ..models.limits import limits_of
from ..notices import notify
from ..parallel.ranks import Ranks, check_launch
from ..reference import runs
from ..reference.models import EarlierAdapter, NoModel, SeparateModel, Source
from ..reference.placing import place_reference, reference_source
from ..reference.scores import Reference
from ..reference.store import store_folder
from ..types import AdapterConfig, Model
from .passes import Passes
from .planner import Planner, sharding_of
from .policy import draws_noise, why_padded_in_training
from .rows import Preparer
from .saving import Saving
from .syncing import SyncReference
from .updates import updates_in_backward


@dataclass(frozen=True)
class Rules:
    """How far a step may depart from TRL's micro-batches."""

    subclass_sees_batches: bool  # A subclass has a method that is written for them and their tensors.
    keep_micro_batches: bool  # Each one is a pack, in training and in evaluation.


@dataclass(frozen=True)
class Parts:
    model: Module
    args: TrainingArguments
    accelerator: Accelerator
    ranks: Ranks
    rules: Rules
    preparer: Preparer
    images: ImageTokens | None
    reference: Reference
    passes: Passes
    saving: Saving

    def own_compiling(self) -> AbstractContextManager[None]:
        """While accelerate prepares the model, which it must not compile whole if its layers are compiled here."""
        off = {"dynamo_plugin": TorchDynamoPlugin(backend="no")} if self.reference.scorer.fuser else {}
        return attributes(self.accelerator.state, **off)

    def new_planner(self, note: str = "") -> Planner:
        """Each run has its own, since memory is measured with its engine and optimizer in place."""
        scorer, rules = self.reference.scorer, self.rules
        return Planner(
            self.model,
            # A subclass may call the model on TRL's padded tensors, which take more memory than the tree.
            replace(scorer, tree=scorer.tree and not rules.subclass_sees_batches),
            self.ranks,
            sharding_of(self.accelerator, self.model),
            self.passes.as_in_training,
            # Other ranks would wait for this one, and an update cannot be taken back.
            can_redo=self.ranks.size == 1 and not (scorer.sharded or updates_in_backward(self.args)),
            recompute_all=checkpointing_of(self.args) != AS_NEEDED,
            max_tokens=option(self.args, "max_pack_tokens"),
            note=note,
        )


def assemble(
    trainer: Trainer,
    ref_model: str | Path | Model | None,
    peft_config: AdapterConfig | None,
    padding: int | str | None,
    overrides: Callable[..., bool],
    needs_reference: bool,
) -> Parts:
    """`padding` is `pad_to_multiple_of` as the user gave it. `overrides` tells which methods a subclass has."""
    model, args, accelerator = trainer.model, trainer.args, trainer.accelerator
    check_launch(accelerator, args)
    ranks = Ranks(args.process_index, args.world_size, accelerator.is_local_main_process)
    base_only = starts_at_random(peft_config)
    source: Source = NoModel(model)
    if needs_reference:
        source = reference_source(model, ref_model, args, tokenizer_of(trainer.processing_class), base_only)
    run = runs.remember(model, source, args, ref_model, trainer.processing_class)
    models = [model, source.module]
    limits = limits_of(models, args.max_length, option(args, "truncation_mode") == "keep_end")

    scorer = _scorer(trainer, models, padding)
    shape_matters = why_shape_matters(models, args.max_length) is not None
    rules = _rules(args, overrides("concatenated_forward", "compute_loss", "prediction_step"), shape_matters)
    passes = _passes(trainer, scorer, source, ranks, rules)

    reusable = not (option(args, "sync_ref_model") or shape_matters or overrides("concatenated_forward"))
    engine_precision = "no" if accelerator.native_amp else accelerator.mixed_precision
    accelerator.native_amp = scorer.precision.autocast is not None  # Callbacks that call the model get the same.
    reference = Reference(source, scorer, ranks, store_folder(option(args, "ref_store")), reusable, engine_precision)
    reference.equals_policy = needs_reference and ref_model is None and not base_only
    if isinstance(source, SeparateModel):
        place_reference(source, accelerator, option(args, "ref_sharding"))
        reference.mark()
        if args.sync_ref_model:
            trainer.add_callback(SyncReference(source))
            reference.casts = passes.casts

    shares = scorer.tree and not scorer.noisy
    # A subclass may edit the tensors of a batch, so those have to be what runs.
    images = image_tokens(model) if scorer.tree and not rules.subclass_sees_batches else None
    preparer = Preparer(args, limits, reference, has_images(trainer), ref_model is not None, shares)
    saving = Saving(args, run, reference, accelerator.state.deepspeed_plugin)
    return Parts(model, args, accelerator, ranks, rules, preparer, images, reference, passes, saving)


def _scorer(trainer: Trainer, models: list[Module], padding: int | str | None) -> Scorer:
    args, accelerator = trainer.args, trainer.accelerator
    tree = use_tree(models, args.max_length, why_padded_in_training(trainer.model, args, has_images(trainer)))
    pad_token_id = tokenizer_of(trainer.processing_class).pad_token_id
    mixed = accelerator.mixed_precision, not accelerator.native_amp
    noisy = tree and draws_noise(trainer.model, args)
    if noisy:
        notify("dropout or jitter is on, and each sequence draws its own. So only the reference shares prefixes.")
    return replace(
        build_scorer(models, accelerator.device, tree, pad_token_id, option(args, "ld_alpha"), *mixed),
        # TRL's "auto" spares cuDNN new shapes. Anywhere else it would only add tokens.
        pad_to_multiple_of=None if padding == "auto" and args.device.type != "cuda" else args.pad_to_multiple_of,
        noisy=noisy,
        fuser=_fuser(trainer) if tree and not noisy else None,
        router_load=getattr(trainer, "aux_loss_enabled", False),
        sharded=trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
    )


def _fuser(trainer: Trainer) -> Fuser | None:
    """It takes the place of accelerate's compiling of the whole model, except where ZeRO-3 hooks into every module."""
    state = trainer.accelerator.state
    plugin, zero = state.dynamo_plugin, state.deepspeed_plugin
    if plugin.backend == "NO" or (zero is not None and zero.zero_stage == 3):
        return None
    return Fuser(plugin.backend.value.lower(), plugin.mode)


def _rules(args: TrainingArguments, subclass_sees_batches: bool, shape_matters: bool) -> Rules:
    # A search for the batch size needs it to bound memory, and NEFTune scales its noise by the padded length.
    per_batch = args.auto_find_batch_size or updates_in_backward(args) or bool(args.neftune_noise_alpha)
    return Rules(subclass_sees_batches, subclass_sees_batches or shape_matters or per_batch)


def _passes(trainer: Trainer, scorer: Scorer, source: Source, ranks: Ranks, rules: Rules) -> Passes:
    model, args, dtype = trainer.model, trainer.args, scorer.precision.autocast
    if trainer.is_fsdp_enabled:
        casts = RandomCasts.of_shards(model, dtype, args.seed, ranks)
    elif scorer.sharded or (rules.subclass_sees_batches and isinstance(source, EarlierAdapter)):
        casts = RandomCasts()  # A subclass may run an adapter's reference in the middle of a pass, on the same layers.
    else:
        casts = RandomCasts.of_layers(model, dtype, args.seed)
    dropout = dropout_rates(model) if args.disable_dropout else []
    return Passes(model, trainer.accelerator, scorer.precision, dropout, casts, rules.subclass_sees_batches)
