"""The forms that a reference takes: a model of its own, the policy with its adapter as it was, or none."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, cast

import torch
from torch import Tensor
from torch.nn import Module

from ..compat.wrappers import language_model
from ..engine.rounding import GAP, Dice, round_into
from ..models.adapters import adapter_configs
from ..notices import notify
from ..parallel.shards import assign, copy_model, gathered, local_part, part_like, reshard
from ..types import Model, Options, PeftModel
from .fingerprint import as_bytes, digest, settings, structure, tensor_digests


def _adapter_settings(model: Module) -> Options:
    return {name: settings(config) for name, config in adapter_configs(model).items()}


class SeparateModel:
    """A second model. If it is our own copy, its weights can wait in a temporary file while they are not needed."""

    def __init__(self, model: Model, owned: bool) -> None:
        self.module, self.owned = model, owned
        self.wrapped: Module = model  # Inside DeepSpeed or FSDP, if it is sharded.
        self.weights = tensor_digests(model.state_dict(keep_vars=True).items())
        self.description = [self.weights, structure(model), _adapter_settings(model)]
        self._file: IO[bytes] | None = None
        self._shapes: list[torch.Size] = []

    @classmethod
    def copy_of(cls, policy: Model) -> "SeparateModel":
        return cls(copy_model(language_model(policy)).requires_grad_(False).eval(), owned=True)

    @property
    def parked(self) -> bool:
        return bool(self._shapes)

    @property
    def can_park(self) -> bool:
        return self.owned and not self.parked

    def live_weights(self) -> dict[str, Tensor]:
        """The weights that the user can still reach."""
        return {} if self.owned else dict(self.module.named_parameters())

    def shards(self) -> dict[str, Tensor]:
        return {name: local_part(parameter) for name, parameter in self.module.named_parameters()}

    def bring_back(self) -> None:
        if self._file is not None and self.parked:
            self._file.seek(0)
            for shard, shape in zip(self.shards().values(), self._shapes, strict=True):
                data = torch.empty(shape, dtype=shard.dtype)
                self._file.readinto(as_bytes(data))  # type: ignore[attr-defined]
                shard.data = data.to(shard.device)
            self._shapes = []

    @contextmanager
    def active(self, policy: Module) -> Iterator[Module]:
        self.bring_back()
        yield self.wrapped
        reshard(self.module)

    def park(self, folder: str) -> None:
        """Free the weights. They are kept on disk, since a later `evaluate` may bring pairs that have no score yet."""
        shards = list(self.shards().values())
        plain = all(type(p) is torch.nn.Parameter and not p.is_meta for p in self.module.parameters())
        if not (self.can_park and plain):
            return
        self._release_gathered()
        if self._file is None:
            try:
                os.makedirs(folder, exist_ok=True)
                file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                for shard in shards:
                    file.write(as_bytes(shard))
                file.flush()
            except OSError as error:
                notify(f"the reference stays in memory, as its weights cannot be set aside in {folder} ({error}).")
                self.owned = False
                return
            self._file = file
        self._shapes = [shard.shape for shard in shards]
        for shard in shards:
            shard.data = shard.new_empty(0)

    def _release_gathered(self) -> None:
        if release := getattr(self.wrapped, "empty_partition_cache", None):
            release()

    @torch.no_grad()
    def update(self, shard_for: Callable[[str, Tensor], Tensor], weight: float = 1.0, dice: Dice | None = None) -> None:
        """Move each weight towards a new value, shard by shard."""
        self._release_gathered()
        reshard(self.module)
        for name, parameter in self.module.named_parameters():
            shard = local_part(parameter).data
            goal = shard_for(name, parameter).to(shard)
            if dice is not None and shard.dtype in GAP:  # The nearest value would often be the old one.
                round_into(shard, shard.float().lerp_(goal.float(), weight), dice)
            else:
                shard.lerp_(goal, weight)

    def follow(self, policy: Module, weight: float, dice: Dice) -> None:
        """TR-DPO's update (arXiv 2404.09656)."""
        reshard(policy)
        sources = dict(zip(self.shards(), policy.parameters(), strict=True))
        self.update(lambda name, parameter: part_like(sources[name], parameter), weight, dice)


def _adds_nothing(model: Module, trainable: dict[str, Tensor]) -> bool:
    """Whether the adapter is a plain LoRA that has not been trained, so that turning it off gives the same model."""
    if any(config.peft_type != "LORA" for config in adapter_configs(model).values()):
        return False
    parts = {name: set(name.split(".")) for name, _ in model.named_parameters()}
    factors = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"}
    adapter = {name for name in parts if parts[name] & set(adapter_configs(model))}
    return adapter == set(trainable) and all(
        parts[name] & factors
        and not (parts[name] & {"lora_B", "lora_embedding_A"} and not value.is_meta and value.any())
        for name, value in trainable.items()
    )


class EarlierAdapter:
    """The policy's own base model, under the trainable weights that it had at the start, or under no adapter."""

    def __init__(self, policy: Model, base_only: bool = False, start: dict[str, Tensor] | None = None) -> None:
        """`start` has the weights that a run began with, or none for no adapter. By default, the present ones."""
        self.module = cast(PeftModel, policy)
        trainable = [name for name, parameter in policy.named_parameters() if parameter.requires_grad]
        if start is None:
            start = {} if base_only else self._values(trainable)
            self.start = {} if _adds_nothing(policy, start) else start
        else:
            self.start, base_only, trainable = start, not start, list(start)
        self.disabled = base_only or (not self.start and bool(trainable))
        self._replaced = set(trainable)
        # An adapter that is off is left out of the key, so that a sweep over ranks or seeds shares its scores.
        off = set(adapter_configs(policy)) if self.disabled else set()
        state = policy.state_dict(keep_vars=True).items()
        self.weights = tensor_digests((name, value) for name, value in state if not off & set(name.split(".")))
        self.weights |= tensor_digests(self.start.items())
        self.description = [self.weights, structure(policy, off), {} if self.disabled else _adapter_settings(policy)]

    def shared_identity(self) -> str:
        """Of the base model's weights that training leaves alone."""
        adapters, state = set(adapter_configs(self.module)), self.module.state_dict(keep_vars=True)
        trained = {id(state[name]) for name in self.start if name in state}
        shared = (name for name in self.weights if name in state and id(state[name]) not in trained)
        return identity({name: self.weights[name] for name in shared if not adapters & set(name.split("."))})

    def live_weights(self) -> dict[str, Tensor]:
        """The weights that the reference reads from the policy."""
        return {name: p for name, p in self.module.named_parameters() if name not in self._replaced}

    def _values(self, names: Iterable[str]) -> dict[str, Tensor]:
        values = {}
        for name in names:
            with gathered(self.module.get_parameter(name)) as full:
                values[name] = full.clone()
        return values

    def _assign(self, values: dict[str, Tensor]) -> None:
        reshard(self.module)
        for name, value in values.items():
            assign(self.module.get_parameter(name), value)

    @contextmanager
    def active(self, policy: Module) -> Iterator[Module]:
        if self.disabled:
            flags = [(parameter, parameter.requires_grad) for parameter in self.module.parameters()]
            prompt_learning = self.module.active_peft_config.is_prompt_learning
            try:
                with self.module.disable_adapter():
                    yield language_model(policy) if prompt_learning else policy
            finally:  # PEFT makes every adapter weight trainable on the way out, even those that the user froze.
                for parameter, flag in flags:
                    parameter.requires_grad = flag
            return
        reshard(self.module)
        current = self._values(self.start)
        try:
            self._assign(self.start)
            yield policy
        finally:
            self._assign(current)


class NoModel:
    """For a reward model, or a loss that needs no reference. Nothing is copied, hashed or run."""

    def __init__(self, policy: Model) -> None:
        self.module = policy
        self.weights: dict[str, str] = {}
        self.description: list[object] = []

    def live_weights(self) -> dict[str, Tensor]:
        return {}

    @contextmanager
    def active(self, policy: Module) -> Iterator[Module]:
        yield policy


Source = SeparateModel | EarlierAdapter | NoModel


def identity(weights: dict[str, str]) -> str:
    """Of the weights alone, and not their names, which libraries change between releases."""
    return digest(sorted(set(weights.values())))
