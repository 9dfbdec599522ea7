"""Keeps the size of packs in line with the memory, over a whole run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import trl
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.nn import Module
from transformers.modeling_layers import GradientCheckpointingLayer

from ..compat.releases import checkpointing_of
from ..compat.sharded import full_shape
from ..engine import memory
from ..engine.activations import LENGTHS, Activations, keeping, measure
from ..engine.memory import Room, Sharding
from ..engine.packing import Budget
from ..engine.plans import Plan, plan
from ..engine.scorer import Scorer
from ..engine.splitting import parts_of
from ..models.families import family_of, text_config
from ..models.limits import vocabulary_size
from ..notices import notify
from ..parallel.ranks import Ranks
from ..tree.scans import CHUNK
from ..types import Group, Pack

SHRINK = 0.7  # After running out of memory, packs get this share of the room that they had.
WHAT_TO_CHANGE = (
    "Lower `max_length`, load the model in bf16, train a LoRA adapter, use `optim='adamw_8bit'`, set "
    "`precompute_ref_log_probs=True` so that the reference leaves memory, or shard with ZeRO-3."
)


def sharding_of(accelerator: Accelerator, model: Module) -> Sharding:
    sizes = {weight: full_shape(weight).numel() for weight in model.parameters()}
    ranks, total = accelerator.num_processes, sum(sizes.values())
    if accelerator.distributed_type == "FSDP":
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        each = [sum(sizes[weight] for weight in layer.parameters()) for layer in layers]
        # What lies outside the layers stays gathered, beside two layers; and all of that has whole gradients.
        # A shard has its gradient, and its exact values while it is rounded.
        return Sharding(3, 2 / ranks, 2 * (total - sum(each) + 2 * max(each, default=0)))
    if getattr(accelerator, "deepspeed_engine_wrapped", None) is None:
        return Sharding()
    engine = accelerator.deepspeed_engine_wrapped.engine
    stage = engine.zero_optimization_stage()
    buckets = engine.zero_reduce_bucket_size() * (2 if engine.zero_overlap_comm() else 1)
    if stage == 3:  # It has set aside its share of the gradients and its bucket already.
        return Sharding(3, 0, min(int(engine.zero_max_live_parameters()), total))
    share = 1 if stage < 2 else 0 if engine.zero_cpu_offload() else 1 / ranks
    return Sharding(stage, share, int(buckets))


@dataclass
class Planner:
    """Cuts each step into packs that fit. All ranks must call its methods together.

    Attributes:
        model: The policy, with activation checkpointing set up as it is in training.
        as_in_training: The context in which training runs the model.
        can_redo: A step that runs out of memory can start again.
        recompute_all: The user asked for activation checkpointing, so it is not left to the memory.
        max_tokens: The user's cap on a pack.
        note: What else the log line should say.
    """

    model: Module
    scorer: Scorer
    ranks: Ranks
    sharding: Sharding
    as_in_training: Callable[[], AbstractContextManager[None]]
    can_redo: bool = False
    recompute_all: bool = False
    max_tokens: int | None = None
    note: str = ""

    def __post_init__(self) -> None:
        self._steps, self._has_optimizer_state = 0, False
        self._share = memory.SAFETY
        self._layers: list[Module] = []
        self._measured: dict[bool, Activations] = {}  # For the tree, and for the padded layout.
        self._budgets: dict[bool, Budget] = {}
        self._announced = ""
        self._latest: tuple[Sequence[Pack], bool, Plan] | None = None

    def plan(self, batches: Sequence[Pack], keep_batches: bool) -> Plan:
        tree = self._runs_as_tree(batches)
        if tree not in self._budgets:
            self._budgets[tree] = self.budget(tree)
            self._announce(self._budgets[tree])
        self._latest = batches, keep_batches, plan(batches, self.ranks, self._budgets[tree], keep_batches)
        return self._latest[-1]

    def _runs_as_tree(self, batches: Sequence[Pack]) -> bool:
        if not self.scorer.tree:
            return False
        own = {key for batch in batches if batch.as_collated for key in batch.tensors}
        keys = set().union(*self.ranks.gather(own))
        if keys and False not in self._measured:
            notify(f"using the padded layout, because the collator's batches must stay as they are: {sorted(keys)}.")
        return not keys

    def look_again(self) -> None:
        """Something large has come or gone: optimizer state, or the reference."""
        self._budgets.clear()

    @contextmanager
    def recomputing(self, pack: Pack) -> Iterator[None]:
        # The last layers are kept, since the backward pass frees them before it recomputes anything.
        with keeping(self._layers[pack.recomputed :]):
            yield

    def within_memory(self, one_step: Callable[[], Tensor], last_update_skipped: bool) -> Tensor:
        """Runs a step, which asks for its `plan`. If memory runs out, it runs again and gets a leaner one."""
        if not self._has_optimizer_state:  # The first update allocates it.
            self.look_again()
            self._has_optimizer_state = self._steps > 0 and not last_update_skipped
        self._steps += 1
        while True:
            self._latest = None
            try:
                return one_step()
            except RuntimeError as error:
                if not (memory.is_out_of_memory(error) and self.can_redo):
                    raise
                cause = str(error)  # The error itself would keep the activations alive.
            self.model.zero_grad()
            clear_device_cache(garbage_collection=True)
            if self._latest is None or not self._shrink(*self._latest):
                raise torch.OutOfMemoryError(cause)

    def _shrink(self, batches: Sequence[Pack], keep_batches: bool, failed: Plan) -> bool:
        """Lowers the budget until these batches get another plan, if they can. Later steps stay as careful."""
        tree = self._runs_as_tree(batches)
        while self._share > 1e-6:
            self._share *= SHRINK
            self._budgets = {tree: self.budget(tree)}
            if _outline(plan(batches, self.ranks, self._budgets[tree], keep_batches)) != _outline(failed):
                notify("memory ran out, so the step starts again in smaller packs, or with more layers recomputed.")
                return True
        return False

    def budget(self, tree: bool) -> Budget:
        """From the memory that is free now."""
        if tree not in self._measured:
            self._measured[tree] = self._measure(tree)
        activations, device = self._measured[tree], self.scorer.device
        self._layers = activations.layers
        pending = memory.pending_bytes(self.model, self.scorer.precision.autocast is not None, self.sharding)
        if self.sharding.stage:  # Shards may wait in host memory, but all work is done on the one device.
            pending = Counter({place: pending.total() for place in activations.costs if place.type == device.type})
        left = {place: memory.free_bytes(place) - pending.get(place, 0) for place in activations.costs}
        capacities = np.min(self.ranks.gather(Room(left, self._share).capacities(activations)), axis=0)
        # From stage 2 on, each pack costs a round of communication.
        budget = memory.training_budget(capacities, device, self.recompute_all, fewest_packs=self.sharding.stage >= 2)
        return replace(
            budget,
            key_cost=memory.key_cost(activations.costs.values()),
            tree=tree,
            shares=not self.scorer.noisy,
            per_sequence=CHUNK if family_of(self.model).mixers else 0,
            multiple=self.scorer.pad_to_multiple_of or 1,
            sharded=self.sharding.stage > 0,
        ).capped(self.max_tokens)

    def _measure(self, tree: bool) -> Activations:
        config, device = text_config(self.model), self.scorer.device
        length = next(n for n in LENGTHS if n < (getattr(config, "max_position_embeddings", None) or np.inf))
        skips_last_token = tree and not (self.scorer.router_load or self.scorer.head.reads_last_token)
        tokens = np.full(length + skips_last_token, vocabulary_size(self.model) // 2, np.int32)
        pack = Pack([Group([tokens], [np.arange(1, len(tokens))], [(0, 0)])])
        scorer = replace(self.scorer, tree=tree, pad_to_multiple_of=None, fuser=None)
        self.model.train()
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):  # noqa: SIM117
            with self.as_in_training():
                return measure(self.model, lambda: scorer(self.model, pack, details=False), length)

    def _announce(self, budget: Budget) -> None:
        recomputed = f"{budget.recomputed(budget.target)} of {len(self._layers)} layers" if self._layers else "no layer"
        if budget.target:
            line = f"packs of about {budget.target:,} tokens, with {recomputed} recomputed.{self.note}"
        else:
            line = f"too little memory is free, so rows run one at a time, with {recomputed} recomputed.{self.note}"
        if line != self._announced:
            notify(line)
        self._announced = line


def _outline(planned: Plan) -> list[tuple[int, int, int]]:
    return [(len(pack.groups), pack.recomputed, len(parts_of(pack))) for pack in planned.packs]


@contextmanager
def explaining_lack_of_memory(args: trl.DPOConfig) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not memory.is_out_of_memory(error):
            raise
        first = "" if checkpointing_of(args) else "Leave `activation_checkpointing` unset. If that is not enough: "
        if args.world_size > 1:
            first += "Set `max_pack_tokens` below the size of packs in the log. If that is not enough: "
        cause = str(error).partition("\n")[0]
        raise torch.OutOfMemoryError(f"Training does not fit in memory. {first}{WHAT_TO_CHANGE}\n{cause}") from error
