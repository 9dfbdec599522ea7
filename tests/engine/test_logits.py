import emulation
import pytest
import tiny
import torch

from trl_dpo_ext.engine import kernels
from trl_dpo_ext.engine.logits import TokenScores, chunked_scores, triton_scores
from trl_dpo_ext.models.families import Transform


@pytest.mark.parametrize("score", [chunked_scores, triton_scores])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("transform", [Transform(), Transform(0.7, 2.0, 90)])
def test_chunks_match_whole_logits(monkeypatch, score, frozen, transform):
    emulation.emulate(monkeypatch, interpret=True)
    # Three chunks, of which the first is kept and the others are recomputed.
    monkeypatch.setattr("trl_dpo_ext.engine.logits.CHUNK_BYTES", 1)
    monkeypatch.setattr("trl_dpo_ext.engine.logits.KEPT_BYTES", 128 * 101 * 4)
    torch.manual_seed(0)
    hidden, weight, bias, factors = (torch.randn(s, device=tiny.DEVICE) for s in [(301, 13), (101, 13), (101,), (301,)])
    leaves = [x.requires_grad_() for x in ([hidden] if frozen else [hidden, weight, bias])]
    targets = torch.randint(90, (301,), device=tiny.DEVICE)
    logits = (hidden @ weight.T + bias)[:, : transform.vocabulary] * transform.scale
    logits = torch.tanh(logits / transform.softcap) * transform.softcap if transform.softcap else logits
    logps = logits.log_softmax(-1)
    expected = TokenScores(
        logps.gather(1, targets[:, None])[:, 0],
        -(logps.exp() * logps).sum(-1),
        logits.mean(-1),
        (logits.argmax(-1) == targets).float(),
        (2 * logps).logsumexp(-1),
    )
    actual = score(hidden, weight, bias, targets, transform)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(x.logps @ factors, leaves) for x in (actual, expected)]
    assert max(map(tiny.error, *gradients)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_bf16_is_no_further_from_fp32_than_trl_is(cpu_bf16, adapter):
    ours, theirs = [], []
    for seed in range(48 if adapter else 8):  # With an adapter the gain is 3%, and one seed varies by 9%.
        policy = tiny.model(seed=seed)
        common = policy, tiny.nudged(policy), tiny.pairs(8, seed)
        options = {"trainer": {"peft_config": tiny.lora()} if adapter else None}
        exact = tiny.run(*common, **options)[0]
        ours.append(tiny.error(tiny.run(*common, bf16=True, **options)[0], exact))
        theirs.append(tiny.error(tiny.run(*common, bf16=True, stock=True, **options)[0], exact))
    assert 1e-4 < sum(ours) <= sum(theirs)


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="about the CPU")
def test_a_cpu_without_bf16_computes_in_fp32(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "cpu_has_bf16", lambda: False)
    tiny.assert_same_run(tiny.run(bf16=True), tiny.run(), tolerance=1e-6)
    assert "no bf16" in caplog.text
