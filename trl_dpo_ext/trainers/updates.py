"""Makes any optimizer's updates to half-precision weights count. The model keeps its dtype throughout."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from ..compat.optimizers import adopt_half_weights
from ..engine.memory import free_bytes
from ..engine.rounding import GAP, Dice, dither, round_into
from ..notices import notify
from ..parallel.ranks import Ranks
from ..parallel.shards import local_part
from ..types import Options

# In fp32: a remainder, two moments and a gradient. In half precision: the gradient again.
MASTER_BYTES = 18
REMAINDERS = "half_precision_remainders"  # Their key in the optimizer's saved state.
# Their optimizers keep a step count for each weight, so they can take one weight at a time.
WEIGHT_BY_WEIGHT = ("torch.optim.", "bitsandbytes.", "transformers.optimization")
LOSES_UPDATES = "this optimizer reaches its weights by itself, so small updates round away. Load the model in fp32."


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def half_weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for weight in _weights(optimizer) if weight.dtype in GAP and weight.requires_grad]


def _wrap(optimizer: Optimizer, name: str, wrapper: Callable[..., object]) -> None:
    """The optimizer stays the object that the user, the scheduler and accelerate know."""
    method = getattr(optimizer, name)

    @functools.wraps(method)
    def wrapped(_: Optimizer, *args: object, **kwargs: object) -> object:
        return wrapper(functools.partial(method, *args, **kwargs), *args)

    setattr(optimizer, name, wrapped.__get__(optimizer))


@contextmanager
def _working_on(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """For a while, the optimizer has other tensors in the places of these weights.

    The weights are left alone: with another dtype, even for a moment, they would lose DDP's gradient hooks.
    """

    def swap(replacements: dict[Tensor, Tensor]) -> None:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(weight, weight) for weight in group["params"]]
        for old in [old for old in replacements if old in optimizer.state]:
            optimizer.state[replacements[old]] = optimizer.state.pop(old)

    swap(stand_ins)
    try:
        yield
    finally:
        swap({stand_in: weight for weight, stand_in in stand_ins.items()})


class MasterWeights:
    """The optimizer works on fp32 weights, and keeps fp32 state.

    A master is held as its remainder over the model's weight, so that it follows when a weight is loaded or edited.
    """

    description = "fp32 master weights"

    def __init__(self, optimizer: Optimizer, seed: int) -> None:
        dice = Dice(seed)
        self.optimizer, self.weights = optimizer, half_weights(optimizer)
        self.remainders = [dither(weight.detach(), dice) for weight in self.weights]
        # Schedule-free optimizers move the weights in `train` and `eval`. Loading casts state to its weight's dtype.
        for name in ("step", "train", "eval"):
            if hasattr(optimizer, name):
                _wrap(optimizer, name, self._on_masters)
        _wrap(optimizer, "state_dict", lambda save: save() | {REMAINDERS: self.remainders})
        _wrap(optimizer, "load_state_dict", self._load)

    @torch.no_grad()
    def _on_masters(self, call: Callable[[], object], *_: object) -> object:
        masters = {weight: rest.add_(weight) for weight, rest in zip(self.weights, self.remainders, strict=True)}
        try:
            for weight, master in masters.items():
                master.requires_grad_().grad = None if weight.grad is None else weight.grad.float()
            with _working_on(self.optimizer, masters):
                return call()
        finally:
            for weight, master in masters.items():
                master.requires_grad_(False).grad = None
                weight.copy_(master)
                master.sub_(weight)

    def _load(self, load: Callable[[], None], saved: Options) -> None:
        self._on_masters(load)
        for remainder, values in zip(self.remainders, saved.get(REMAINDERS, []), strict=False):
            remainder.copy_(values)


class RandomRounding:
    """Takes no more memory than plain half-precision training: one weight at a time is updated in fp32 and rounded."""

    description = "stochastic rounding"

    def __init__(self, optimizer: Optimizer, dice: Callable[[], Dice]) -> None:
        self.optimizer, self.dice = optimizer, dice
        # Torch's optimizers keep state in their weight's dtype. The others choose their own, and are left to it.
        self.rounds_state = type(optimizer).__module__.startswith("torch.optim.")
        _wrap(optimizer, "step", self._step)
        _wrap(optimizer, "load_state_dict", self._load)

    @torch.no_grad()
    def _step(self, step: Callable[[], object], *_: object) -> None:
        gradients = {weight: weight.grad for weight in half_weights(self.optimizer) if weight.grad is not None}
        for weight in gradients:
            weight.grad = None  # An optimizer passes over a weight that has no gradient.
        step()
        self.optimizer.zero_grad()
        dice = self.dice()
        # Smallest first, so that the gradients freed by then make room for the largest.
        for weight in sorted(gradients, key=Tensor.numel):
            self._update(weight, gradients.pop(weight), step, dice)

    def _update(self, weight: Tensor, gradient: Tensor, step: Callable[[], object], dice: Dice) -> None:
        exact, state = weight.detach().float(), self.optimizer.state[weight]
        for name in self._moments(weight):
            state[name] = state[name].float()
        exact.requires_grad_().grad = gradient.float()
        with _working_on(self.optimizer, {weight: exact}):
            step()
        exact.requires_grad_(False).grad = None
        round_into(local_part(weight.detach()), local_part(exact), dice)
        del exact
        # Adam's second moment changes by a thousandth in a step, which the nearest bf16 would lose too.
        for name in self._moments(weight):
            half = torch.empty_like(state[name], dtype=torch.bfloat16)
            round_into(local_part(half), local_part(state[name]), dice)
            state[name] = half

    def _moments(self, weight: Tensor) -> list[str]:
        state = self.optimizer.state[weight] if self.rounds_state else {}
        return [name for name, value in state.items() if name != "step" and isinstance(value, Tensor)]

    def _load(self, load: Callable[[], None], *_: object) -> None:
        """Loading casts state to its weight's dtype, and squared gradients are too small for fp16."""
        dtype = torch.bfloat16 if self.rounds_state else torch.float32
        stand_ins = {weight: weight.new_empty((), dtype=dtype) for weight in half_weights(self.optimizer)}
        with _working_on(self.optimizer, stand_ins):
            load()


def _reaches(value: object, weights: set[Tensor], depth: int) -> bool:
    if isinstance(value, Tensor):
        return value in weights
    if isinstance(value, torch.nn.Module):
        return not weights.isdisjoint(value.parameters())
    if isinstance(value, Optimizer):
        value = value.param_groups
    items = (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else []
    )
    return depth > 0 and any(_reaches(item, weights, depth - 1) for item in items)


def takes_stand_ins(optimizer: Optimizer) -> bool:
    """Whether it finds its weights through `param_groups` alone, and not by a list or an inner optimizer of its own."""
    others = [value for name, value in vars(optimizer).items() if name not in ("param_groups", "state")]
    return not _reaches(others, set(half_weights(optimizer)), depth=5)


def masters_fit(weights: list[Tensor]) -> bool:
    """They may take half of what is free, which leaves the other half to activations."""
    counts: Counter[torch.device] = Counter()
    for weight in weights:
        counts[weight.device] += weight.numel()
    return all(2 * MASTER_BYTES * count <= free_bytes(device) for device, count in counts.items())


def updates_in_backward(args: TrainingArguments) -> bool:
    return args.optim.endswith(("layerwise", "lomo"))


def switch_mode(optimizer: Optimizer | None, mode: str) -> None:
    """A schedule-free optimizer puts other weights in place for "eval" than for "train"."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()


def prepare(trainer: Trainer, ranks: Ranks, resuming: bool) -> str:
    """Sees to a trainer's optimizer, and returns what the log should say of it. All ranks must call this together."""
    model, seed = trainer.model, trainer.args.seed
    if trainer.is_deepspeed_enabled:
        if not resuming:
            dither_zero_masters(model, seed)
        return ""
    if updates_in_backward(trainer.args):
        if any(weight.requires_grad and weight.dtype in GAP for weight in model.parameters()):
            notify(LOSES_UPDATES)
        return ""
    return keep_small_updates(trainer.optimizer, ranks, seed, lambda: trainer.state.global_step)


def keep_small_updates(
    accelerated: AcceleratedOptimizer, ranks: Ranks, seed: int, step_number: Callable[[], int]
) -> str:
    optimizer = accelerated.optimizer
    weights = half_weights(optimizer)
    if weights and "keeps_small_updates" not in vars(optimizer):
        if not takes_stand_ins(optimizer):
            notify(LOSES_UPDATES)
            return ""
        if hasattr(optimizer, "check_overrides"):  # bitsandbytes finds the embeddings by their identity, once.
            optimizer.check_overrides()
        # FSDP saves an optimizer's state weight by weight, and would leave the remainders out.
        sharded = any(local_part(weight) is not weight for weight in weights)
        roomy = all(ranks.gather(masters_fit(weights))) and not sharded
        if roomy or not (sharded or type(optimizer).__module__.startswith(WEIGHT_BY_WEIGHT)):
            way: MasterWeights | RandomRounding = MasterWeights(optimizer, seed)
        else:
            way = RandomRounding(optimizer, lambda: Dice(seed, step_number()))
        vars(optimizer)["keeps_small_updates"] = f" Half-precision weights learn through {way.description}."
        adopt_half_weights(accelerated)
    return vars(optimizer).get("keeps_small_updates", "")


def dither_zero_masters(model: torch.nn.Module, seed: int) -> None:
    """DeepSpeed has master weights, but starts them where small updates never reach the model; see `dither`."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

    dice = Dice(seed)
    for weight in model.parameters():
        master = safe_get_full_fp32_param(weight) if weight.requires_grad and weight.dtype in GAP else None
        if master is not None:
            half = master.to(weight.dtype)
            safe_set_full_fp32_param(weight, dither(half, dice).add_(half))
