"""What the tree cannot serve is an error, and never a guess."""

import pytest
import tiny
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from trl_dpo_ext.engine import kernels
from trl_dpo_ext.tree.mixers import TreeAware


def without_the_tree(forward):
    return lambda *args, tree_index=None, **options: forward(*args, **options)


@pytest.mark.parametrize(
    ("family", "mixer", "kind"),
    [("qwen3_5_text", "linear_attn", "scan"), ("lfm2", "conv", "convolution"), ("nemotron_h", "mixer", "scan")],
)
def test_a_mixer_that_misses_the_tree(family, mixer, kind):
    policy = tiny.model(family)
    module = getattr(policy.model.layers[0], mixer)
    module.forward = without_the_tree(module.forward)
    with pytest.raises(RuntimeError, match=f"Only 0 of 1 layers with {kind}.*prefix_tree=False"):
        tiny.build(policy, tiny.model(family)).train()


@pytest.mark.parametrize(
    "given", [{"indices": torch.zeros(1)}, {"is_causal": False}, {"attention_mask": torch.zeros(1)}]
)
def test_a_keyword_that_attention_does_not_know(given):
    policy = tiny.model()
    policy.model.layers[1].self_attn.register_forward_pre_hook(lambda _, a, k: (a, k | given), with_kwargs=True)
    with pytest.raises(RuntimeError, match=rf"gives its attention \['{next(iter(given))}'\]"):
        tiny.build(policy).train()


def test_a_fast_kernel_that_drops_its_first_state_is_passed_over(monkeypatch, gpu, caplog):
    name = "torch_chunk_gated_delta_rule"
    sound = TreeAware(getattr(modeling_qwen3_5, name), name)
    faulty = TreeAware(sound.in_pytorch, name)
    faulty.own = lambda *args, initial_state, **options: sound.in_pytorch(*args, **options)
    device = torch.device(tiny.DEVICE)
    assert kernels.settle(device, torch.bfloat16, 8, (sound,)).tree.fast_mixers
    assert not kernels.settle(device, torch.bfloat16, 8, (faulty,)).tree.fast_mixers
    assert "a hybrid's own kernel failed its check" in caplog.text
