import types

import pytest
import tiny
import torch


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_matches_trl_and_its_own_forward(family, caplog):
    policy = tiny.model(family)
    reference = tiny.nudged(policy)
    if family == "llama4_text":  # TRL looks for the backbone under this name, and finds none.
        policy.base_model_prefix = reference.base_model_prefix = "model"
    checkpointing = policy.supports_gradient_checkpointing
    ours, theirs = tiny.assert_matches_trl(policy, reference, activation_checkpointing=checkpointing)
    assert caplog.text.count("padded layout") == (family in tiny.PADDED)
    for key, value in theirs[0].items():
        assert ours[0][key] == pytest.approx(value, rel=1e-4, abs=1e-5), key
    table = tiny.build(tiny.model(family), pad_to_multiple_of=16).score(tiny.pairs(3))
    for row in table:
        assert [row["chosen_logps"], row["rejected_logps"]] == pytest.approx(
            tiny.row_logps(policy.eval(), row), abs=1e-4
        )


def test_the_router_loss_is_of_each_micro_batch_as_in_trl():
    policy = tiny.model("mixtral")
    tiny.assert_matches_trl(policy, tiny.nudged(policy), per_device_train_batch_size=2, gradient_accumulation_steps=4)


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 30, "factor": 2.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 30}),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", **LONGROPE}, "original_max_position_embeddings": 30}),
    ],
)
@pytest.mark.parametrize("max_length", [30, 64])
def test_rope_that_depends_on_the_batch(family, changes, max_length, caplog):
    policy = tiny.model(family, **changes)
    options = {"max_length": max_length, "per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.1}
    tiny.assert_matches_trl(policy, tiny.nudged(policy), **options)
    assert ("rotary" in caplog.text) == (max_length > 30)


def test_a_layer_that_bypasses_the_tree_is_caught():
    policy = tiny.model()
    attention = policy.model.layers[1].self_attn
    attention.config = types.SimpleNamespace(_attn_implementation="sdpa")
    with pytest.raises(RuntimeError, match="Only 1 of 2 layers"):
        tiny.build(policy).train()


def test_a_head_with_an_unknown_transform_is_refused():
    class Doubled(type(tiny.model("bloom"))):
        def forward(self, **kwargs):
            output = super().forward(**kwargs)
            output.logits = output.logits * 3
            return output

    torch.manual_seed(0)
    with pytest.raises(ValueError, match="computes its logits"):
        tiny.build(Doubled(tiny.config("bloom"))).train()
