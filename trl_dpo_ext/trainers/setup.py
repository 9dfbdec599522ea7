"""Builds the trainer's collaborators: the scorer, the reference and the planner."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import trl

from ..config import AS_NEEDED, option
from ..engine.casts import layers_on_the_grid, rounded_shards, shards_on_the_grid
from ..engine.choices import build_scorer, use_tree, why_shape_matters
from ..models.dropout import dropout_rates
from ..models.limits import limits_of
from ..reference import runs
from ..reference.models import SeparateModel
from ..reference.placing import place_reference, reference_source
from ..reference.scores import Reference
from ..reference.store import store_folder
from .planner import Planner, sharding_of
from .policy import why_padded_in_training
from .reference import SyncReference


class SetUpHooks(trl.DPOTrainer):
    def _set_up_models(self, ref_model: Any, base_only: bool, pad_to_multiple_of: int | None) -> None:
        args, accelerator = self.args, self.accelerator
        source = reference_source(self.model, ref_model, args, self._tokenizer, base_only)
        models = [self.model, source.module]
        name = str(ref_model) if isinstance(ref_model, str | Path) else None
        origins = runs.Origin.of(self.model), runs.Origin.of(source.module, name)
        self._run, self._has_ref_model = runs.remember(self.model, source, args, origins), ref_model is not None
        self._run.processor = self.processing_class
        self._limits = limits_of(models, args.max_length, args.truncation_mode == "keep_end")
        self._dropout = dropout_rates(self.model) if args.disable_dropout else []
        reason = why_padded_in_training(self.model, args, self._is_vision_dataset)
        tree, pad_token_id = use_tree(models, args.max_length, reason), self._tokenizer.pad_token_id
        mixed = accelerator.mixed_precision, not accelerator.native_amp
        self._scorer = replace(
            build_scorer(models, accelerator.device, tree, pad_token_id, *mixed),
            ld_alpha=self.ld_alpha,
            pad_to_multiple_of=pad_to_multiple_of,
            router_load=self.aux_loss_enabled,
            sharded=self.is_deepspeed_enabled or self.is_fsdp_enabled,
        )
        # These hooks are written for TRL's micro-batches and their tensors, so they get those.
        self._batch_hooks = self._overrides("concatenated_forward", "compute_loss", "prediction_step")
        # A subclass may run an adapter's reference in the middle of a pass, on the same layers.
        own_casts = not (self._scorer.sharded or (self._batch_hooks and source.module is self.model))
        autocast = self._scorer.autocast
        self._layers_on_the_grid = layers_on_the_grid(self.model, autocast) if autocast and own_casts else []
        shards = shards_on_the_grid(self.model, autocast) if autocast and self.is_fsdp_enabled else set()
        names = set().union(*self._ranks.gather(shards))  # FSDP may load real weights on the first rank only.
        self._with_rounded_shards = lambda: rounded_shards(self.model, names, autocast, args.seed)
        fixed_shape = why_shape_matters(models, args.max_length) is not None
        # Some optimizers update in every backward pass, and a search for the batch size needs it to bound memory.
        self._updates_in_backward = args.optim.endswith(("layerwise", "lomo"))
        per_batch = args.auto_find_batch_size or self._updates_in_backward or args.neftune_noise_alpha
        # Other ranks would wait for this one, and an update cannot be taken back.
        self._can_redo_step = self._ranks.size == 1 and not (self._scorer.sharded or self._updates_in_backward)
        self._whole_batches = bool(self._batch_hooks or fixed_shape or per_batch)
        own_forward = self._overrides("concatenated_forward")
        reusable = not (args.sync_ref_model or fixed_shape or own_forward)
        folder = store_folder(option(args, "ref_store"))
        precision = accelerator.mixed_precision if not accelerator.native_amp else "no"
        accelerator.native_amp = self._scorer.autocast is not None  # Callbacks that call the model get the same.
        self._reference = Reference(source, self._scorer, self._ranks, folder, reusable, precision)
        if own_forward:
            self._reference.forward = lambda model, pack: self._forward(model, pack.as_batch())
        self._implicit_reference = self._at_start = ref_model is None and not base_only
        if isinstance(source, SeparateModel):
            place_reference(source, accelerator, args)
            self._reference.mark()
        if args.sync_ref_model:
            self.add_callback(SyncReference(source))
            self._reference.moving_layers = self._layers_on_the_grid, args.seed

    def _new_planner(self) -> Planner:
        return Planner(
            self.model,
            # A subclass may call the model on TRL's padded tensors, which take more memory than the tree.
            replace(self._scorer, tree=self._scorer.tree and not self._batch_hooks),
            self._ranks,
            sharding_of(self.accelerator, self.model, self.deepspeed),
            self._as_in_training,
            recompute_all=self.args.activation_checkpointing != AS_NEEDED,
            max_tokens=option(self.args, "max_pack_tokens"),
            note=self._update_note,
        )
