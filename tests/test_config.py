import pytest
import tiny
import trl
from transformers import TrainingArguments

from trl_dpo_ext import DPOConfig, DPOTrainer


@pytest.mark.parametrize("config", [DPOConfig, trl.DPOConfig])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "sigmod"}, "Did you mean 'sigmoid'"),
        ({"f_divergence_type": "kl"}, "Unknown `f_divergence_type`"),
        ({"beta": 0.0}, "`beta` is 0.0"),
        ({"beta": float("nan")}, "`beta` is nan"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "below 0.5"),
        ({"loss_type": "hinge", "label_smoothing": 0.1}, "no meaning"),
        ({"label_smoothing_factor": 0.1}, "DPO's option is `label_smoothing`"),
        ({"ld_alpha": 2.0}, "from 0 to 1"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "stale"),
    ],
)
def test_bad_settings_are_refused_when_the_trainer_is_built(config, options, message):
    with pytest.raises(ValueError, match=message):
        DPOTrainer(tiny.model(), args=config(**tiny.settings(**options)), processing_class=tiny.tokenizer())


def test_old_arguments_name_their_replacement():
    with pytest.raises(TypeError, match="processing_class"):
        DPOTrainer(tiny.model(), tokenizer=tiny.tokenizer())
    with pytest.raises(TypeError, match=r"DPOConfig\(beta="):
        DPOTrainer(tiny.model(), beta=0.1)
    with pytest.raises(TypeError, match="set `max_length`"):
        DPOConfig(max_prompt_length=512)
    with pytest.raises(TypeError, match="loss_weights"):
        DPOConfig(rpo_alpha=1.0)


def test_an_older_script_stops_with_every_change_that_it_needs():
    with pytest.raises(TypeError) as config:
        DPOConfig("out", warmup_ratio=0.1, max_prompt_length=5, overwrite_output_dir=True, lerning_rate=1e-6)
    with pytest.raises(TypeError) as trainer:
        DPOTrainer(tiny.model(), args=TrainingArguments("out", use_cpu=True), beta=0.1, tokenizer=tiny.tokenizer())
    for error, remedies in (
        (config, ["`warmup_steps`", "`max_length`", "leave it out", "mean `learning_rate`"]),
        (trainer, ["DPOConfig(beta=", "processing_class", "in place of `TrainingArguments"]),
    ):
        assert all(remedy in line for remedy, line in zip(remedies, str(error.value).splitlines()[1:], strict=True))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("get_batch_loss_metrics", "override `dpo_loss"),
        ("_compute_loss", "never called"),
        ("dpo_loss", "policy, reference"),
    ],
)
def test_old_hooks_name_todays(name, message):
    with pytest.raises(TypeError, match=message):
        tiny.build(cls=type("Old", (DPOTrainer,), {name: lambda self, a, b, c, d: None}))


def test_a_loss_that_is_already_reduced_is_refused():
    cls = type("Mean", (DPOTrainer,), {"dpo_loss": lambda self, policy, reference: policy.chosen_logps.mean()})
    with pytest.raises(ValueError, match="a loss for each pair"):
        tiny.build(cls=cls).train()


def test_an_option_without_effect_is_named(caplog):
    tiny.build()
    assert "no effect" not in caplog.text
    tiny.build(pad_to_multiple_of=8)
    assert "`pad_to_multiple_of` has no effect" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_init_kwargs": {"torch_dtype": "bfloat16"}}, "Name it `dtype`"),
        ({"loss_type": "kto_pair"}, "KTOTrainer"),
        ({"loss_type": "cpo", "metric_for_best_model": "bt/chosen_fell"}, "need no reference"),
    ],
)
def test_settings_that_would_fail_late_or_do_nothing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(**options)
