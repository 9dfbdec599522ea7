import numpy as np
import pytest
import tiny
import torch

from trl_dpo_ext.tree import blocks
from trl_dpo_ext.tree.attention import attend_at_once, attend_by_run
from trl_dpo_ext.tree.build import build_tree
from trl_dpo_ext.tree.index import TreeIndex, TreeKernels
from trl_dpo_ext.tree.tensors import gather, on_device


def test_a_prompts_gradients_from_many_answers_are_summed_in_fp32():
    rows = torch.zeros(2, 1, dtype=torch.bfloat16, device=tiny.DEVICE, requires_grad=True)
    gather(rows, torch.zeros(1024, dtype=torch.int64, device=tiny.DEVICE)).sum().backward()
    assert rows.grad.flatten().tolist() == [1024, 0]  # In bf16, 256 + 1 is 256.


def test_the_keys_of_a_prompt_with_128_answers_get_fp32s_gradient():
    tree = build_tree([np.array([*range(20), 100 + answer, 7], np.int32) for answer in range(128)])
    torch.manual_seed(0)
    inputs = [torch.randn(len(tree.tokens), 2, 16, device=tiny.DEVICE).bfloat16() for _ in range(3)]
    gradients = []
    for attend, dtype in ((attend_at_once, torch.bfloat16), (attend_by_run, torch.float32)):
        q, k, v = (x.to(dtype).requires_grad_() for x in map(torch.clone, inputs))
        attend(q, k, v, TreeIndex(tree, TreeKernels()), 0.25, None).sum().backward()
        gradients.append(torch.cat([k.grad[:20], v.grad[:20]]).float())
    assert tiny.error(*gradients) < 2**-8


@pytest.mark.parametrize("window", [None, 1, 6, 11])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_in_blocks_is_sdpas(monkeypatch, dtype, window):
    monkeypatch.setattr(blocks, "BLOCK", 8)
    prefix = np.arange(19, dtype=np.int32)
    tree = build_tree([np.concatenate([prefix[:cut], prefix[: cut + 1] + 50]) for cut in (0, 3, 16, 19)])
    torch.manual_seed(0)
    inputs = [torch.randn(len(tree.tokens), heads, width).to(dtype) for heads, width in ((6, 8), (2, 8), (2, 4))]
    results = []
    for attend, own in ((blocks.InBlocks.apply, dtype), (attend_by_run, torch.float32)):
        q, k, v = (x.to(own, copy=True).requires_grad_() for x in inputs)
        output = attend(q, k, v, TreeIndex(tree, TreeKernels()), 0.3, window)
        output.float().square().sum().backward()
        results.append(torch.cat([x.flatten().float() for x in (output, q.grad, k.grad, v.grad)]))
    # A processor with AMX rounds the inputs of these products, and so runs them for bf16 alone.
    exact = dtype == torch.float32 and not torch.cpu._is_amx_tile_supported()
    assert tiny.error(*results) < (1e-6 if exact else 2**-7)
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_a_copy_to_a_device_without_pinned_memory_waits(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, **options: asked.append((device.type, options)))
    on_device(np.arange(3), torch.device("mps"))
    assert asked == [("mps", {})]


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_tree_holds_through_a_backward_pass_that_the_user_starts(reentrant):
    trainer = tiny.build()
    model, batch = trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))
    gradients = []
    for _ in range(2):
        trainer.concatenated_forward(model, batch).chosen_logps.sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
        assert model.config._attn_implementation == "sdpa"
        model.zero_grad()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert tiny.error(*gradients) < 1e-6
