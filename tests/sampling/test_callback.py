import numpy as np
import pytest
import tiny
import torch

from trl_dpo_ext import SampleAnswersCallback


def test_samples_are_logged_with_the_right_kl_and_leave_training_alone():
    # One-token answers, so that the KL can be summed exactly.
    policy, prompt = tiny.model(), "Q0: a"
    reference = tiny.nudged(policy, 0.05)
    policy.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    trainer = tiny.build(policy, reference, trainer={"eval_dataset": tiny.pairs(2)})
    callback = SampleAnswersCallback(trainer, [prompt] * 2000, lambda _, texts: [3] * len(texts), 1, batch_size=1000)
    trainer.add_callback(callback)
    state = torch.get_rng_state()
    metrics = trainer.evaluate()
    assert torch.equal(state, torch.get_rng_state())

    ids = torch.tensor([tiny.tokenizer().encode(prompt)], device=policy.device)
    p, q = (model(ids).logits[0, -1].log_softmax(-1).detach() for model in (policy, reference))
    spread = np.std([row["kl"] for row in callback.history]) / 2000**0.5
    assert metrics["eval_samples/kl"] == pytest.approx((p.exp() * (p - q)).sum().item(), abs=3 * spread)
    assert metrics["eval_samples/ended"] == pytest.approx(p[2].exp().item(), abs=0.01)
    assert (metrics["eval_samples/length"], trainer.state.log_history[-1]["eval_samples/reward"]) == (1, 3)


def test_answers_stop_at_their_end_token():
    policy = tiny.model("phi")
    with torch.no_grad():
        policy.lm_head.bias[2] = 4.5
    trainer = tiny.build(policy, trainer={"eval_dataset": tiny.pairs(2)})
    callback = SampleAnswersCallback(trainer, ["a", "longer"] * 20, max_new_tokens=4)
    trainer.add_callback(callback)
    metrics = trainer.evaluate()
    assert 0.2 < metrics["eval_samples/ended"] < 1
    assert all(row["ended"] or row["length"] == 4 for row in callback.history)
    assert {row["length"] for row in callback.history} == {1, 2, 3, 4}
    assert metrics["eval_samples/kl"] == pytest.approx(0, abs=1e-5)
