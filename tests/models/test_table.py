"""The family table is what these tests prove."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
import twins

from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.models import families
from trl_dpo_ext.models.table import FAMILIES, Family, as_markdown
from trl_dpo_ext.types import distinct_tokens

ON_THE_TREE = sorted(name for name, family in FAMILIES.items() if family.why_padded is None)
# The types that people tune now.
CURRENT = """
    gemma4_text ministral ministral3 glm4 glm4_moe glm4_moe_lite olmo3 cohere2 exaone4 seed_oss apertus minimax_m2
    qwen2_moe phi laguna gemma3 gemma4 gemma4_unified mistral3 mistral4 qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5
    qwen3_5_moe qwen3_next olmo_hybrid kimi_linear lfm2 lfm2_moe nemotron_h granitemoehybrid falcon_h1
"""
KINDS = ["gemma4", "qwen3_5", "kimi_linear", "lfm2", "nemotron_h", "falcon_h1"]


def gaps(model, scale=1):
    """The largest gap in log-probability between the tree and one sequence at a time, and that of the gradients."""
    pack, model = twins.forest(scale), model.to(tiny.DEVICE)
    expected = twins.with_gradient(model, twins.one_at_a_time(model, pack))
    result = Scorer(Precision(model.device), tree=True)(model, pack)
    logps, gradient = twins.with_gradient(model, torch.stack([result.chosen_logps, result.rejected_logps], 1))
    return (logps - expected[0]).abs().max().item(), tiny.error(gradient, expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_TREE)
def test_each_listed_type_is_exact(name):
    model = twins.twin(name)
    assert families.why_no_tree(model) is None
    # A hybrid's sequences are long enough for states to be handed on twice.
    assert max(gaps(model, scale=9 if families.family_of(model).mixers else 1)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted((twins.CAUSAL | twins.MULTIMODAL) - FAMILIES.keys()))
def test_no_other_type_would_be(monkeypatch, name):
    """If this fails for a new type, add it to the table."""
    monkeypatch.setitem(FAMILIES, name, Family(mixers=True))
    try:
        model = twins.twin(name)
        exact = model.config.model_type == name and not families.why_no_tree(model) and max(gaps(model)) < 1e-4
    except (ValueError, RuntimeError, AttributeError, IndexError):  # No twin, or it cannot run on the tree.
        exact = False
    assert not exact


@pytest.mark.slow
@pytest.mark.parametrize("name", CURRENT.split())
def test_a_current_type_gives_trls_update_on_its_distinct_tokens(name):
    policy = twins.twin(name)
    reference = tiny.nudged(policy, 0.005)
    tiny.assert_matches_trl(policy, reference, activation_checkpointing=False)
    trainer = tiny.build(policy, reference)
    groups = next(iter(trainer.get_train_dataloader()))["pack"].groups
    seen = tiny.count_tokens(policy)
    trainer.train()
    assert 0.9 < seen[-1] / distinct_tokens([each for group in groups for each in group.sequences]) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("adapter", [False, True])
def test_each_kind_with_recomputation_and_lora(name, adapter):
    policy = twins.twin(name)
    options = {"trainer": {"peft_config": twins.lora()} if adapter else None, "activation_checkpointing": True}
    tiny.assert_matches_trl(policy, tiny.nudged(policy, 0.005), twins.long_pairs(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_in_bf16_on_a_gpus_kernels(monkeypatch, gpu, caplog, name):
    # With every expert on, rounding cannot send a token elsewhere.
    monkeypatch.setitem(twins.SIZES, twins.EXPERTS_PER_TOKEN, 4)
    policy = twins.twin(name)
    common = policy, tiny.nudged(policy, 0.005), twins.long_pairs()
    ours, _ = tiny.run(*common, bf16=True)
    assert "padded" not in caplog.text and "failed its check" not in caplog.text
    half = [copy.deepcopy(each).bfloat16() for each in common[:2]]
    row = tiny.build(*half, bf16=True).score(common[2])[0]
    assert [row["chosen_logps"], row["rejected_logps"]] == pytest.approx(tiny.row_logps(half[0].float(), row), abs=2e-3)
    monkeypatch.undo()
    exact, theirs = (tiny.run(*common, stock=True, bf16=bf16)[0] for bf16 in (False, True))
    assert 1e-4 < tiny.error(ours, exact) < 2 * tiny.error(theirs, exact)


@pytest.mark.parametrize("name", ["llama4_text", "deepseek_v32", "glm_moe_dsa", "deepseek_v4", "jamba", "qwen4_text"])
def test_what_the_tree_would_get_wrong_stays_padded(name):
    assert families.why_config_is_padded(twins.AutoConfig.for_model(name))


def test_a_verdict_holds_for_a_config_and_not_for_a_type():
    assert "'chunked_attention'" in families.why_config_is_padded(
        tiny.config("qwen3", layer_types=["chunked_attention", "full_attention"])
    )
    assert "llava with bloom" in families.why_config_is_padded(
        twins.AutoConfig.for_model("llava", text_config=tiny.config("bloom"))
    )


def test_the_manuals_list_is_the_tables():
    """To write it again: python -m trl_dpo_ext.models.table"""
    assert as_markdown() in (Path(__file__).parents[2] / "docs/models.md").read_text()
