import numpy as np
import pytest
import tiny
from datasets import Dataset
from simulation import Peak

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.engine.splitting import parts_of
from trl_dpo_ext.types import Pack


def ranked(answers, length, prompt=10):
    rng = np.random.default_rng(0)
    completions = [rng.integers(4, 200, length - i % 3).tolist() for i in range(answers)]
    return {"prompt_ids": [5] * prompt, "completions_ids": completions, "scores": list(range(answers))}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("options", [{"activation_checkpointing": True}, {"loss_type": "plackett_luce"}], ids=str)
def test_a_row_in_parts_gives_the_same_update(family, options):
    policy, data = tiny.model(family), Dataset.from_list([ranked(7, 30), ranked(2, 60)])
    reference = tiny.nudged(policy)
    expected = tiny.run(policy, reference, data, ref_store="off", **options)
    seen = tiny.count_tokens(policy)
    tiny.assert_same_run(tiny.run(policy, reference, data, max_pack_tokens=75, **options), expected)
    assert max(seen[1:]) <= 75  # The first pass measures memory.


def test_parts_are_scored_in_fp32_too():
    policy, data = tiny.model().bfloat16(), Dataset.from_list([ranked(5, 30)])
    whole, split = (tiny.build(policy, ref_store="off", max_pack_tokens=n).score(data) for n in (None, 40))
    assert split["chosen_logps"][:] == pytest.approx(whole["chosen_logps"][:], abs=1e-4)


def test_many_answers_take_little_more_memory_than_one_pair():
    model = tiny.model(num_hidden_layers=8, intermediate_size=256).train()

    def peak(answers, most):
        pack = Pack([group_from_row(ranked(answers, 120), None)], most=most)
        with Peak(model) as memory:
            Scorer(Precision(model.device), tree=True)(model, pack, details=False).chosen_logps.sum().backward()
        model.zero_grad()
        return memory.most

    assert peak(16, most=130) < 1.1 * peak(2, most=None) < 0.2 * peak(16, most=None)


def test_short_answers_to_a_long_prompt_stay_together():
    assert len(parts_of(Pack([group_from_row(ranked(3, 10, prompt=200), None)], most=50))) == 1
