import copy
import math

import peft
import pytest
import tiny
from datasets import Dataset

from trl_dpo_ext import DPOConfig, DPOTrainer, score_pairs


def assert_table(table, policy, reference, beta=0.1):
    for row in table:
        (chosen, rejected), (ref_chosen, ref_rejected) = tiny.row_logps(policy, row), tiny.row_logps(reference, row)
        margin = beta * (chosen - ref_chosen - rejected + ref_rejected)
        expected = {
            "chosen_logps": chosen, "rejected_logps": rejected, "ref_chosen_logps": ref_chosen,
            "ref_rejected_logps": ref_rejected, "chosen_reward": beta * (chosen - ref_chosen),
            "rejected_reward": beta * (rejected - ref_rejected), "margin": margin,
            "probability": 1 / (1 + math.exp(-margin)), "chosen_tokens": len(row["chosen"]) + 1,
            "rejected_tokens": len(row["rejected"]) + 1,
        }  # fmt: skip
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=5e-5)


def test_both_interfaces_match_one_sequence_at_a_time():
    policy, data = (
        tiny.model(),
        tiny.pairs(17).add_column("topic", list("abcdefghijklmnopq")).add_column("margin", [7] * 17),
    )
    reference = tiny.nudged(policy)
    trainer = DPOTrainer(policy, reference, DPOConfig(**tiny.settings(beta=0.3)), processing_class=tiny.tokenizer())
    for table in (trainer.score(data), score_pairs(policy, reference, data, 0.3, processing_class=tiny.tokenizer())):
        assert table["row"] == list(range(17))
        assert (table["topic"], table["input_margin"]) == (data["topic"], [7] * 17)
        assert_table(table, policy, reference, 0.3)


def test_models_and_adapters_by_name():
    base = tiny.model()
    base.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    tuned = tiny.nudged(base)
    tuned.save_pretrained("tuned")
    tiny.tokenizer().save_pretrained("tuned")
    adapted = tiny.nudged(peft.get_peft_model(type(base).from_pretrained("base"), tiny.lora()), 0.1)
    adapted.save_pretrained("adapter")
    data = tiny.pairs(4)
    assert_table(score_pairs("tuned", "base", data), tuned, base)
    assert_table(score_pairs("adapter", None, score_pairs("base", "tuned", data)), adapted, base)
    assert_table(score_pairs("tuned", "adapter", data), tuned, adapted)
    assert_table(score_pairs(adapted.train(), None, data), adapted, base)
    assert adapted.training
    with pytest.raises(ValueError, match="Only an adapter"):
        score_pairs("tuned", None, data)


def test_ranked_and_dropped_rows(caplog):
    rows = [
        {"prompt": "p" * 40, "completions": ["a", "b"], "scores": [1, 0]},
        {"prompt": "q", "completions": ["a", "bb", "ccc"], "scores": [0, 2, 0]},
    ]
    policy = tiny.model()
    table = score_pairs(
        policy, copy.deepcopy(policy), Dataset.from_list(rows), processing_class=tiny.tokenizer(), max_length=30
    )
    assert [(r["row"], r["chosen_index"], r["rejected_index"], r["rejected_tokens"]) for r in table] == [
        (1, 1, 0, 2),
        (1, 1, 2, 4),
    ]
    assert "1 rows have no score" in caplog.text
