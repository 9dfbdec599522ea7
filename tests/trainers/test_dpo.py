import copy
import gc
import math
import pickle
import weakref

import peft
import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from trl.trainer.dpo_trainer import DataCollatorForPreference

from trl_dpo_ext import DPOTrainer

SEVERAL_STEPS = {
    "max_steps": 5,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.1,
}


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 7},
        {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_grad_norm": 1.0},
        {"sync_ref_model": True, "ref_model_sync_steps": 2},
        {"precompute_ref_log_probs": True},
        {"max_length": 32},
        {"max_length": 20, "truncation_mode": "keep_end"},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"pad_to_multiple_of": 16, "dataloader_num_workers": 1},
    ],
    ids=str,
)
def test_each_step_has_trls_pairs_and_keys(options):
    policy = tiny.model()
    ours, theirs = tiny.assert_matches_trl(policy, tiny.nudged(policy), tiny.pairs(12), **SEVERAL_STEPS | options)
    for our_log, their_log in zip(ours, theirs, strict=True):
        assert set(their_log) <= set(our_log)
        for key in ("logps/chosen", "rewards/margins", "rewards/accuracies", "num_tokens", "grad_norm", "epoch"):
            assert our_log[key] == pytest.approx(their_log[key], rel=1e-4, abs=1e-5), key


def test_a_plain_trl_config_and_a_model_by_name():
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    trainers = [
        cls("model", args=trl.DPOConfig(**tiny.settings()), train_dataset=tiny.pairs())
        for cls in (DPOTrainer, trl.DPOTrainer)
    ]
    before = tiny.weights(trainers[0].model)
    for trainer in trainers:
        trainer.train()
    assert isinstance(trainers[0], trl.DPOTrainer)
    assert trainers[0].state.total_flos == trainers[1].state.total_flos > 0
    assert tiny.error(*(tiny.weights(trainer.model) - before for trainer in trainers)) < 1e-4


@pytest.mark.parametrize(
    ("adapter", "tree"),
    [
        (lambda: tiny.lora(lora_dropout=0.5), True),
        (lambda: tiny.lora(use_dora=True, target_modules=["q_proj"]), True),
        (lambda: tiny.lora(modules_to_save=["lm_head"], target_modules=["q_proj"]), True),
        (lambda: tiny.lora(init_lora_weights="pissa"), True),
        (lambda: peft.IA3Config(task_type="CAUSAL_LM"), True),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), False),
        (lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), False),
    ],
)
def test_peft_matches_trl(adapter, tree, caplog):
    options = {**SEVERAL_STEPS, "max_steps": 2, "activation_checkpointing": tree}
    ours, theirs = (tiny.run(stock=stock, trainer={"peft_config": adapter()}, **options) for stock in (False, True))
    tiny.assert_same_run(ours, theirs)
    assert ("padded layout" not in caplog.text) == tree


def test_a_stream_matches_trl():
    policy = tiny.model()
    tiny.assert_matches_trl(policy, tiny.nudged(policy), tiny.pairs(20).to_iterable_dataset(), **SEVERAL_STEPS)


class SkipsFirstToken(DataCollatorForPreference):
    def torch_call(self, examples):
        batch = super().torch_call(examples)
        batch["completion_mask"] *= batch["completion_mask"].cumsum(1) > 1
        return batch


class OwnPositions(DataCollatorForPreference):
    def torch_call(self, examples):
        batch = super().torch_call(examples)
        return batch | {"position_ids": 2 * torch.arange(batch["input_ids"].size(1)).expand_as(batch["input_ids"])}


@pytest.mark.parametrize("collator", [SkipsFirstToken, OwnPositions])
def test_a_custom_collator_matches_trl(collator, caplog):
    policy = tiny.model()
    tiny.assert_matches_trl(policy, tiny.nudged(policy), trainer={"data_collator": collator(0)}, **SEVERAL_STEPS)
    assert caplog.text.count("padded layout") == (collator is OwnPositions)


def test_a_subclass_that_edits_the_batch_and_the_loss_matches_trl():
    def subclass(base):
        class Edited(base):
            def compute_loss(self, model, inputs, **kwargs):
                inputs = inputs | {"input_ids": inputs["input_ids"].clamp(max=70)}
                return 2 * super().compute_loss(model, inputs, **kwargs) + model.lm_head.weight.square().mean()

        return Edited

    policy = tiny.model()
    common = policy, tiny.nudged(policy)
    ours = tiny.run(*common, cls=subclass(DPOTrainer), **SEVERAL_STEPS)
    tiny.assert_same_run(ours, tiny.run(*common, cls=subclass(trl.DPOTrainer), stock=True, **SEVERAL_STEPS))


def test_a_compute_loss_written_from_scratch_matches_trl():
    def compute_loss(self, model, inputs, **_):
        ours, theirs = (m(inputs["input_ids"], inputs["attention_mask"]).logits for m in (model, self.ref_model))
        return (ours - theirs.detach()).square().mean()

    policy = tiny.model()
    own = [type("Own", (base,), {"compute_loss": compute_loss}) for base in (DPOTrainer, trl.DPOTrainer)]
    tiny.assert_same_run(*(tiny.run(policy, tiny.nudged(policy), cls=cls, **SEVERAL_STEPS) for cls in own))


def test_packs_can_be_capped():
    policy = tiny.model()
    seen = tiny.count_tokens(policy)
    tiny.assert_same_run(tiny.run(policy, max_pack_tokens=100), tiny.run(), 1e-5)
    assert 60 < max(seen[1:]) <= 100  # The first pass measures the memory.


def test_an_overridden_forward_serves_policy_and_reference():
    class PerToken(DPOTrainer):
        def concatenated_forward(self, model, batch):
            result = super().concatenated_forward(model, batch)
            result.chosen_logps = result.chosen_logps / result.chosen_lengths
            result.rejected_logps = result.rejected_logps / result.rejected_lengths
            return result

    policy = tiny.model()
    common = policy, tiny.nudged(policy)
    tiny.run(*common)  # Stores summed scores, which must not be reused.
    tiny.assert_same_run(tiny.run(*common, cls=PerToken), tiny.run(*common, loss_type="sigmoid_norm", stock=True))


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("opt", {"dropout": 0.5, "layerdrop": 0.5}),
        ("gpt2", {"attn_pdrop": 0.5}),
        ("falcon", {"hidden_dropout": 0.5, "attention_dropout": 0.5}),
    ],
)
def test_disable_dropout_covers_every_form(family, rates):
    trainer = tiny.build(tiny.model(family, **rates), activation_checkpointing=True)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert {name: getattr(trainer.model.config, name) for name in rates} == rates


@pytest.mark.parametrize("options", [{"disable_dropout": False}, {"neftune_noise_alpha": 50.0}], ids=str)
def test_noise_that_was_asked_for_is_applied(options, caplog):
    _, logs = tiny.run(tiny.model(attention_dropout=0.5), **options)
    assert abs(logs[0]["rewards/chosen"]) > 1e-3
    assert ("padded layout" in caplog.text) == ("neftune_noise_alpha" in options)


def test_under_dropout_each_sequence_draws_its_own_and_none_is_padded():
    """Two equal answers have a margin of zero unless they, and their prompts, draw apart."""
    rows = [{"prompt_ids": list(range(4, 24 + i)), "chosen_ids": [30], "rejected_ids": [30]} for i in range(4)]
    policy = tiny.nudged(peft.get_peft_model(tiny.model(), tiny.lora(lora_dropout=0.5)), 0.1)
    trainer = tiny.build(policy, data=Dataset.from_list(rows), disable_dropout=False)
    seen = tiny.count_tokens(policy)
    trainer.train()
    assert seen[1:3] == [23, 2 * (20 + 21 + 22 + 23)]  # The reference shares, and the policy does not.
    assert abs(trainer.state.log_history[0]["rewards/margins"]) > 1e-4
    assert trainer.score(Dataset.from_list(rows))["margin"][:] == [0] * 4


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_nan_stops_before_the_update_and_names_the_rows(where):
    class Poisoned(DPOTrainer):
        def dpo_loss(self, policy, reference):
            loss = super().dpo_loss(policy, reference)
            if where == "loss":
                return loss.masked_fill(policy.chosen_lengths == 31, math.nan)
            return loss + (policy.chosen_logps * 0).sqrt()

    rows = tiny.rows()
    rows[5]["chosen"] = "x" * 30
    trainer = tiny.build(data=Dataset.from_list(rows), cls=Poisoned)
    before = tiny.weights(trainer.model)
    with pytest.raises(
        FloatingPointError, match=rf"{where} is not finite at step 1, on rows \[{'5]' if where == 'loss' else '0, 1'}"
    ):
        trainer.train()
    assert torch.equal(tiny.weights(trainer.model), before)


class Interrupt(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            raise KeyboardInterrupt


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("interrupted", [False, True])
def test_the_model_stays_ordinary(adapter, interrupted):
    extra = {"peft_config": tiny.lora() if adapter else None, "callbacks": [Interrupt()] * interrupted}
    trainer = tiny.build(bf16=True, max_steps=2, trainer=extra, neftune_noise_alpha=1.0 if interrupted else None)
    with pytest.raises(KeyboardInterrupt) if interrupted else torch.enable_grad():
        trainer.train()
    model, row = trainer.model.eval(), tiny.rows()[0]
    expected = tiny.row_logps(model, row)
    trainer.save_model("saved")
    if adapter:
        loaded = peft.PeftModel.from_pretrained(tiny.model(), "saved")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
        assert loaded.config.use_cache
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device=model.device)
    options = {"input_ids": ids, "attention_mask": ids > 0, "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(**options), loaded.to(model.device).generate(**options))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    for other in [loaded, *copies]:
        assert tiny.row_logps(other, row) == pytest.approx(expected, abs=1e-5)


def test_training_again_after_an_interruption_and_with_a_second_trainer():
    model = tiny.model()
    first = tiny.build(model, max_steps=2, trainer={"callbacks": [Interrupt()]}, gradient_accumulation_steps=2)
    with pytest.raises(KeyboardInterrupt):
        first.train()
    expected = tiny.run(model, tiny.model(), max_steps=2, stock=True)
    before = tiny.weights(model)
    first.remove_callback(Interrupt)
    first.train()
    assert tiny.error(tiny.weights(model) - before, expected[0]) < 1e-4

    gone = [weakref.ref(x) for x in (first, first._reference.source.module, first.optimizer)]
    del first
    second = tiny.build(model)
    second.train()
    gc.collect()
    assert second.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert [ref() for ref in gone] == [None] * 3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_under_autocast_skips_the_copy_to_fp32_and_gives_the_same_bits(monkeypatch, cpu_bf16, checkpointing):
    def train():
        policy = tiny.nudged(peft.get_peft_model(tiny.model().bfloat16(), tiny.lora()))
        trainer, seen = tiny.build(policy, bf16=True, activation_checkpointing=checkpointing), set()
        layer = policy.base_model.model.model.layers[0].mlp.down_proj
        layer.lora_A.default.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
        trainer.train()
        assert layer.cast_input_dtype_enabled
        return tiny.weights(policy), seen

    weights, seen = train()
    monkeypatch.setattr("trl_dpo_ext.engine.precision._is_plain_lora", lambda _: False)
    expected, seen_with_casts = train()
    assert (seen, seen_with_casts) == ({torch.bfloat16}, {torch.float32})
    assert tiny.error(weights, expected) == 0
