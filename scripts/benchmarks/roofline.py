"""An ESTIMATE of a cold step of 8 pairs on one H100, beside TRL's. Nothing is timed.

The model's own layers run on fake tensors. Each operation takes the longest of its arithmetic, its memory traffic and
a launch, and a step takes at least as long as the host needs to launch them all. Attention, the head and the optimizer
are reckoned by formula. TRL is the same code on its padded batch, with every layer recomputed or none.
"""

from collections import Counter
from contextlib import nullcontext
from unittest import mock

import numpy as np
import peft
import torch
from fusion import KERNELS, SHAPES, Count
from synthetic import LENGTHS
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, Qwen3Config

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.tree.build import build_tree
from trl_dpo_ext.types import Pack

# Assumed rates, about two thirds to three quarters of the card's stated peaks; and seconds for a launch.
PRODUCTS, ATTENTION, BANDWIDTH, DEVICE_LAUNCH, HOST_LAUNCH = 650e12, 250e12, 2.6e12, 2.5e-6, 12e-6
LAYERS, VOCABULARY, PAIRS = {"Qwen3 0.6B, full": 28, "Qwen3 8B, LoRA": 36}, 151_936, 8


class Clock(Count):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: Counter[str] = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = self.total.copy()
        result = super().__torch_dispatch__(function, types, args, kwargs)
        launched, moved = self.total - before
        if function.__name__.startswith(("mm", "addmm")):
            left, right = args[-2:]
            traffic = (left.nbytes + right.nbytes + result.nbytes) / BANDWIDTH
            self.seconds["products"] += max(2 * left.numel() * right.size(1) / PRODUCTS, traffic, DEVICE_LAUNCH)
        elif launched and not any(word in function.__name__ for word in ("attn", "attention")):
            self.seconds["element-wise"] += max(moved / BANDWIDTH, DEVICE_LAUNCH)
        self.seconds["host"] += launched * HOST_LAUNCH
        return result


def traced(shape: tuple[int, int, int, bool], layers: int, pack: Pack, ours: bool, recompute: bool) -> Counter[str]:
    hidden, inner, heads, lora = shape
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": 8}
    # A fake weight cannot be moved, and PEFT would move it to where it is already.
    with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.object(torch.nn.Module, "to", lambda m, *_, **__: m):
        config = Qwen3Config(num_hidden_layers=layers, vocab_size=128, **sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if lora else torch.float32)
        model.enable_input_require_grads()
        if recompute:
            model.activation_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model
        precision = Precision(torch.device("cpu"), torch.bfloat16)
        scorer = Scorer(precision, tree=ours, kernels=KERNELS, pad_to_multiple_of=128)
        with Clock() as clock, precision.without_adapter_casts(model) if ours else nullcontext():
            with torch.no_grad(), model.disable_adapter() if lora else nullcontext():
                scorer(model, pack)
            scorer(model.train(), pack).chosen_logps.sum().backward()
    weights = sum(p.numel() for p in model.parameters() if p.requires_grad)
    clock.seconds["element-wise"] += 40 * weights / BANDWIDTH  # Clipping and Adam: ten passes in fp32.
    return clock.seconds


def step(name: str, pack: Pack, ours: bool, recompute: bool = False) -> Counter[str]:
    hidden, _, heads, lora = shape = SHAPES[name]
    layer = traced(shape, 2, pack, ours, recompute) - traced(shape, 1, pack, ours, recompute)
    seconds = Counter({kind: LAYERS[name] * time for kind, time in layer.items()})
    sequences = [tokens for group in pack.groups for tokens in group.sequences]
    width = -(-max(map(len, sequences)) // 128) * 128
    # TRL's mask hides about half of the scores, and is given the benefit of that.
    scores = build_tree(sequences).positions.sum() if ours else len(sequences) * width**2 / 2
    seconds["attention"] = LAYERS[name] * (4.5 + recompute) * 4 * scores * heads * 128 / ATTENTION
    scored = sum(len(at) for group in pack.groups for at in group.scored)
    seconds["products"] += (5 - lora) * 2 * scored * hidden * VOCABULARY / PRODUCTS
    return seconds


def total(seconds: Counter[str]) -> float:
    return max(seconds["host"], seconds.total() - seconds["host"])


def main() -> None:
    rng = np.random.default_rng(0)
    for data, (prompt, answer) in LENGTHS.items():
        means = {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": answer}
        lengths = [{name: min(1 + int(rng.gamma(3, m / 3)), 960) for name, m in means.items()} for _ in range(PAIRS)]
        pack = Pack([group_from_row({n: rng.integers(128, size=k) for n, k in row.items()}, 1024) for row in lengths])
        for name in SHAPES:
            ours, default, fastest = step(name, pack, True), step(name, pack, False, True), step(name, pack, False)
            share = ours["element-wise"] / (ours.total() - ours["host"])
            print(
                f"{name}, {data}, estimated: {total(ours) * 1e3:.0f} ms, {share:.0%} of it element-wise; "
                f"{total(default) / total(ours):.1f} times TRL's defaults, and {total(fastest) / total(ours):.1f} "
                "times TRL without recomputation",
                flush=True,
            )


if __name__ == "__main__":
    main()
