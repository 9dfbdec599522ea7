import itertools

import pytest
import tiny
import torch

from trl_dpo_ext.tree import attention

SHAPES = (torch.Size([4, 8]), torch.Size([2, 8]), torch.Size([2, 8]))


def plain_kernel(bottom_right):
    """The documented behaviour of a variable-length kernel, one sequence at a time."""

    def kernel(q, k, v, q_offsets, k_offsets, max_q, max_k, *, scale, window_size):
        outputs = []
        for (a, b), (c, d) in zip(itertools.pairwise(q_offsets), itertools.pairwise(k_offsets), strict=True):
            distance = torch.arange(b - a)[:, None] + bottom_right * ((d - c) - (b - a)) - torch.arange(d - c)
            seen = (distance >= 0) & ((distance <= window_size[0]) | (window_size[0] < 0))
            scores = torch.einsum("qhw,khw->hqk", q[a:b], k[c:d]) * scale
            outputs.append(torch.einsum("hqk,khw->qhw", scores.masked_fill(~seen, -torch.inf).softmax(-1), v[c:d]))
        return torch.cat(outputs)

    return kernel


@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("bottom_right", [False, True])
def test_the_start_up_check_accepts_only_a_right_kernel(monkeypatch, bottom_right, windowed):
    monkeypatch.setattr(attention.varlen, "varlen_attn", plain_kernel(bottom_right))
    assert attention.kernel_agrees.__wrapped__(torch.device("cpu"), torch.float32, SHAPES, windowed) == bottom_right


def test_a_kernel_that_cannot_run_is_passed_over(caplog):
    assert not attention.kernel_agrees.__wrapped__(torch.device("cpu"), torch.float32, SHAPES, False)
    assert "runs through SDPA" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("windowed", [False, True])
def test_the_real_kernel_passes_its_check(windowed):
    shapes = (torch.Size([8, 64]), torch.Size([2, 64]), torch.Size([2, 64]))
    assert attention.kernel_agrees(torch.device("cuda"), torch.bfloat16, shapes, windowed)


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
