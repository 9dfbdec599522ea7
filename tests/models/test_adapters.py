"""Every PEFT method and LoRA start that is accepted gives one set of numbers, and the others are refused."""

import dataclasses
import typing

import peft
import pytest
import tiny
import torch
from peft.tuners import lora
from peft.tuners.lora import astra, corda
from transformers import AutoModelForCausalLM

from trl_dpo_ext import score_pairs
from trl_dpo_ext.models.adapters import METHODS, REFUSED

HELD_OUT = tiny.pairs(3, 7)
SMALL = {
    "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "r": 4, "num_virtual_tokens": 3,
    "n_frequency": 16, "block_size": 4, "boft_block_size": 4, "vector_length": 4, "group_size": 4,
}  # fmt: skip
SPECIAL = {
    "ADALORA": {"r": 8, "init_r": 4, "target_r": 2, "total_step": 10},
    "IA3": {"target_modules": None},
    "LN_TUNING": {"target_modules": None},
    "OFT": {"r": 0, "oft_block_size": 4},
    "TRAINABLE_TOKENS": {"target_modules": None, "token_indices": [70, 71]},
}
STARTS = {
    **dict.fromkeys((True, False, "gaussian", "orthogonal", "olora", "pissa", "pissa_niter_2", "mica", "nora"), {}),
    "eva": {"eva_config": peft.EvaConfig()},
    "corda": {"corda_config": lora.config.CordaConfig()},
    "astra": {"astra_config": lora.config.AstraConfig()},
    "lora_ga": {"lora_ga_config": peft.LoraGAConfig()},
    "loftq": {"loftq_config": peft.LoftQConfig()},
}
OPTIONS = {
    "use_dora": True, "use_rslora": True, "bias": "all", "lora_bias": True, "modules_to_save": ["lm_head"],
    "trainable_token_indices": [70, 71], "alora_invocation_tokens": [70], "layer_replication": [(0, 2), (1, 2)],
    "velora_config": lora.config.VeloraConfig(num_groups=4), "kasa_config": lora.config.KasaConfig(),
    "monteclora_config": lora.config.MontecloraConfig(),
}  # fmt: skip


def config_of(method, **changes):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: SMALL[name] for name in known & SMALL.keys()} | SPECIAL.get(method, {}) | changes)


@pytest.fixture
def base():
    tiny.model(attention_bias=True).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


@torch.no_grad()
def own_logp(model, row=HELD_OUT[0]):
    """Virtual tokens come before the real ones."""
    prompt, answer = (tiny.tokenizer().encode(text) for text in (row["prompt"], row["chosen"] + "</s>"))
    ids = torch.tensor([prompt + answer], device=model.device)
    logits = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -len(answer) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum().item()


def assert_one_set_of_numbers(model, config=None, reference=None, **options):
    """By default the reference is the model as it is handed over."""
    before = own_logp(model) if reference is None else reference
    trainer = tiny.build(model, max_steps=2, beta=0.5, trainer={"peft_config": config}, **options)
    trainer.train()
    trainer.save_model()
    expected = trainer.score(HELD_OUT)
    for policy in (trainer.model, trainer.args.output_dir):
        tiny.assert_same_scores(score_pairs(policy, None, HELD_OUT, ref_store="off"), expected)
    assert expected[0]["chosen_logps"] == pytest.approx(own_logp(trainer.model), abs=2e-4)
    assert expected[0]["ref_chosen_logps"] == pytest.approx(before, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(METHODS))
def test_each_method(base, method):
    assert_one_set_of_numbers(base, config_of(method))


def started(model, start):
    """The starts that look at data do so here."""
    config = config_of("LORA", init_lora_weights=start, **STARTS[start])
    ids = torch.randint(4, tiny.VOCABULARY, (8, 64), generator=torch.Generator().manual_seed(0))
    if start == "corda":
        corda.preprocess_corda(model, config, lambda: [model(line[None]) for line in ids])
    elif start == "astra":
        astra.preprocess_astra(model, config, lambda: [model(line[None]) for line in ids])
    elif start == "lora_ga":
        peft.preprocess_loraga(model, config, lambda: model(ids, labels=ids).loss.backward())
    model = peft.get_peft_model(model, config)
    if start == "eva":
        peft.initialize_lora_eva_weights(model, [{"input_ids": line[None]} for line in ids], show_progress_bar=False)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("start", STARTS)
def test_each_start_of_lora(base, start):
    assert_one_set_of_numbers(started(base, start))


def test_a_start_that_peft_cannot_repeat_survives_a_second_round(base):
    assert_one_set_of_numbers(started(base, "corda"))
    first = score_pairs("out", None, HELD_OUT)[0]["chosen_logps"]
    assert_one_set_of_numbers("out", reference=first, output_dir="second")


def test_such_a_start_that_was_trained_beforehand_is_never_loaded_on_the_wrong_base(base):
    tiny.build(tiny.nudged(started(base, "corda"))).save_model()
    with pytest.raises(ValueError, match="cannot be made again.*merge_and_unload"):
        score_pairs("out", "base", HELD_OUT)


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_of_lora(base, option):
    assert_one_set_of_numbers(peft.get_peft_model(base, config_of("LORA", **{option: OPTIONS[option]})))


def test_no_method_or_start_is_overlooked():
    assert {method.value for method in peft.PeftType} == METHODS | REFUSED.keys()
    named = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
    assert {name.replace("[number of iters]", "2") for name in named} <= STARTS.keys()


@pytest.mark.parametrize("method", REFUSED)
def test_the_other_methods_are_refused(base, method):
    with pytest.raises(ValueError, match=f"{method} adapter is not supported, since"):
        tiny.build(base, trainer={"peft_config": config_of(method)})


def test_scoring_refuses_them_too(base):
    with pytest.raises(ValueError, match="LILY adapter is not supported"):
        score_pairs(peft.get_peft_model(base, config_of("LILY")), None, HELD_OUT)
