import copy
import inspect
import math

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
import trl
import twins
from datasets import Dataset
from torch.nn.functional import logsigmoid
from trl.trainer.reward_trainer import DataCollatorForPreference

import trl_dpo_ext
from trl_dpo_ext import RewardTrainer, score_pairs, write_report
from trl_dpo_ext.models.families import why_no_tree
from trl_dpo_ext.models.table import FAMILIES

KEYS = ("min_reward", "mean_reward", "max_reward", "accuracy", "margin", "num_tokens")
RANKED = [
    {"prompt": "Q: one?", "completions": ["aa", "abc", "b", "c" * 30], "scores": [3, 1, 1, 0]},
    {"prompt": "Q: two?", "completions": ["x", "yy"], "scores": [0, 5]},
]


def run(model, data=None, **options):
    trainer = tiny.reward_trainer(copy.deepcopy(model), data, **options)
    before = tiny.weights(trainer.model)
    trainer.train()
    return tiny.weights(trainer.model) - before, [log for log in trainer.state.log_history if "loss" in log]


def assert_matches_trl(model, data=None, **options):
    ours, theirs = (run(model, data, stock=stock, **copy.deepcopy(options)) for stock in (False, True))
    tiny.assert_same_run(ours, theirs)
    return ours[1], theirs[1]


def with_margins(count=8):
    return tiny.pairs(count).add_column("margin", np.linspace(-1, 2, count))


def as_chats(row):
    turn = lambda role, name: [{"role": role, "content": row[name]}]  # noqa: E731
    return {side: turn("user", "prompt") + turn("assistant", side) for side in ("chosen", "rejected")}


def test_the_constructor_and_defaults_are_trls():
    ours, theirs = (list(inspect.signature(package.RewardTrainer).parameters) for package in (trl_dpo_ext, trl))
    assert ours == [*theirs, "unknown"]
    ours, theirs = (package.RewardConfig("out", use_cpu=True).to_dict() for package in (trl_dpo_ext, trl))
    assert {name for name in theirs if ours[name] != theirs[name]} <= {
        "activation_checkpointing",
        "gradient_checkpointing",
    }


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("centering", [None, 0.1])
@pytest.mark.parametrize("margins", [False, True])
def test_the_update_and_the_logs_are_trls(margins, centering, lora):
    model, data = tiny.reward_model(), with_margins() if margins else tiny.pairs()
    extra = {"peft_config": tiny.lora(task_type="SEQ_CLS")} if lora else {}
    assert tiny.reward_trainer(copy.deepcopy(model), trainer=extra)._scorer.tree
    ours, theirs = assert_matches_trl(
        model, data, center_rewards_coefficient=centering, trainer=extra, max_steps=2, learning_rate=0.1
    )
    assert [ours[0][key] for key in KEYS] == pytest.approx([theirs[0][key] for key in KEYS], abs=1e-5)
    assert ours[0]["bt/accuracy"] == theirs[0]["accuracy"]


def ids_of(row):
    return {f"{side}_ids": tiny.tokenizer().encode(row["prompt"] + row[side]) for side in ("chosen", "rejected")}


LAYOUTS = {
    "whole chats": lambda row: as_chats(row),
    "whole texts": lambda row: {side: row["prompt"] + row[side] for side in ("chosen", "rejected")},
    "no shared opening": lambda row: {"chosen": "x" + row["chosen"], "rejected": "y" + row["rejected"]},
    "own ids": ids_of,
    "own ids beside text": lambda row: row | ids_of(row),
    "older names": lambda row: {name.replace("_", "_input_"): ids for name, ids in ids_of(row).items()},
    "one answer opens the other": lambda row: {"chosen_ids": [9, 8, 7, len(row["prompt"]) + 4], "rejected_ids": [9, 8]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trls_layouts_give_its_tokens_and_update(layout):
    data = Dataset.from_list([LAYOUTS[layout](row) for row in tiny.rows()])
    ours, theirs = (tiny.reward_trainer(data=data, stock=stock).train_dataset for stock in (False, True))
    assert ours["chosen_ids"][:] == theirs["chosen_ids"][:] and ours["rejected_ids"][:] == theirs["rejected_ids"][:]
    assert_matches_trl(tiny.reward_model(), data)


def test_prepared_rows_train_again_with_or_without_their_text():
    model, prepared = tiny.reward_model(), tiny.reward_trainer().train_dataset
    for data in (prepared, prepared.remove_columns(["prompt", "chosen", "rejected"])):
        tiny.assert_same_run(run(model, data), run(model))


@pytest.mark.parametrize(
    "options",
    [
        {"prefix_tree": False},
        {"max_pack_tokens": 20},
        {"activation_checkpointing": True},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3},
        {"train_sampling_strategy": "group_by_prompt"},
        {"trainer": {"data_collator": lambda rows: DataCollatorForPreference(0)(rows)}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_any_way_to_run_a_step_gives_trls_update(options):
    model = tiny.reward_model()
    tiny.assert_same_run(run(model, with_margins(), **options), run(model, with_margins(), stock=True))


def test_long_rows_are_dropped_as_in_trl(capsys):
    assert_matches_trl(tiny.reward_model(), max_length=34)
    kept = len(tiny.reward_trainer(stock=True, max_length=34).train_dataset)
    assert 0 < kept < 8 and f"{8 - kept} dropped, as prompt and answer are longer" in capsys.readouterr().out


def test_when_padding_is_the_end_token_the_token_before_it_is_read():
    words = tiny.tokenizer()
    words.pad_token = words.eos_token
    assert_matches_trl(tiny.reward_model(), trainer={"processing_class": words})


def test_an_encoder_runs_padded():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, num_labels=1, initializer_range=0.3, **sizes)
    model = transformers.BertForSequenceClassification(config)
    assert why_no_tree(model)
    assert_matches_trl(model, with_margins())


def test_a_head_of_ones_own_runs_as_it_is_written():
    class Doubled(transformers.LlamaForSequenceClassification):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = 2 * output.logits
            return output

    assert_matches_trl(Doubled(tiny.config(num_labels=1)))


CLASSIFIERS = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, family in FAMILIES.items() if n in CLASSIFIERS and not family.why_padded])
def test_every_classifier_on_the_tree_gives_its_own_rewards(name):
    config = twins.twin(name).config
    config.num_labels = 1
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    table = score_pairs(model, None, tiny.pairs(3), processing_class=tiny.tokenizer(), max_length=64)
    expected = [tiny.one_reward(model, row["prompt"] + row["rejected"]).item() for row in table]
    assert why_no_tree(model) is None or name == "ctrl"
    assert table["rejected_reward"][:] == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("max_length", [None, 20])
def test_ranked_rows_against_one_sequence_at_a_time(tree, max_length):
    model, total = tiny.reward_model(), 0
    change, logs = run(model, Dataset.from_list(RANKED), prefix_tree=tree, max_length=max_length)
    for row in RANKED:
        count = 3 if max_length else 4  # The fourth answer does not fit, and its row trains without it.
        rewards = torch.stack([tiny.one_reward(model, row["prompt"] + text) for text in row["completions"][:count]])
        scores = torch.tensor(row["scores"][:count])
        total += -logsigmoid(rewards[:, None] - rewards)[scores[:, None] > scores].mean() / 2
    total.backward()
    assert logs[0]["loss"] == pytest.approx(total.item(), abs=1e-5)
    assert tiny.error(-change, torch.cat([p.grad.flatten() for p in model.parameters()])) < 1e-4


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("own", [False, True])
def test_a_score_tables_margin_is_never_the_loss_margin(own, times):
    data = table = with_margins() if own else tiny.pairs()
    for _ in range(times):
        table = tiny.reward_trainer(tiny.reward_model(seed=3)).score(table)
    model = tiny.reward_model()
    expected = run(model, data)
    tiny.assert_same_run(run(model, table), expected)
    tiny.assert_same_run(run(model, tiny.reward_trainer(data=table).train_dataset), expected)


def test_a_margin_that_is_no_number_names_its_row():
    with pytest.raises(ValueError, match="Row 2: `margin` is None"):
        tiny.reward_trainer(data=tiny.pairs(3).add_column("margin", [1.0, 2.0, None]))


def test_evaluation_scores_and_report():
    model, data = tiny.reward_model(), with_margins()
    seen = lambda prediction: {"first": float(prediction.predictions[0, 0])}  # noqa: E731
    trainer = tiny.reward_trainer(model, trainer={"compute_metrics": seen})
    ours, theirs = trainer.evaluate(data), tiny.reward_trainer(model, stock=True).evaluate(data)
    for key in ("loss", *KEYS):
        assert ours[f"eval_{key}"] == pytest.approx(theirs[f"eval_{key}"], abs=1e-5), key
    table = trainer.score(data)
    chosen, rejected = (
        [tiny.one_reward(model, r["prompt"] + r[side]).item() for r in data] for side in ("chosen", "rejected")
    )
    assert table["chosen_reward"][:] == pytest.approx(chosen, abs=1e-5) and ours["eval_first"] == pytest.approx(
        chosen[0], abs=1e-5
    )
    assert table["probability"][0] == pytest.approx(1 / (1 + math.exp(rejected[0] - chosen[0])), abs=1e-5)
    assert table["input_margin"][:] == data["margin"][:]
    assert trainer.predict(data).predictions[:, 0] == pytest.approx(chosen + rejected, abs=1e-5)
    page = write_report(table, by="prompt").html
    assert "Accuracy" in page and "eference" not in page.replace("Preference", "")


def test_a_policys_columns_stay_out_of_a_reward_models_table():
    policy = tiny.model()
    table = tiny.reward_trainer().score(tiny.build(policy, tiny.nudged(policy)).score(tiny.pairs()))
    assert "ref_chosen_logps" not in table.column_names and "input_ref_chosen_logps" in table.column_names


@pytest.mark.parametrize("task", ["full", "SEQ_CLS", "CAUSAL_LM", None])
def test_a_saved_run_scores_as_its_trainer_and_resumes(task, caplog):
    words = tiny.tokenizer()
    words.pad_token = None  # Training then pads with the end token, which the base's config does not say.
    tiny.model(pad_token_id=None).save_pretrained("base")
    words.save_pretrained("base")
    extra = {"processing_class": None, "peft_config": None if task == "full" else tiny.lora(task_type=task)}
    options = {"trainer": extra, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
    trainer = tiny.reward_trainer("base", **options)
    trainer.train()
    trainer.save_model()
    expected = trainer.score(tiny.pairs(5, 1))["chosen_reward"][:]
    assert score_pairs("out", None, tiny.pairs(5, 1))["chosen_reward"][:] == pytest.approx(expected, abs=1e-5)
    assert (f"`pad_token_id={words.eos_token_id}`" in caplog.text) == (task != "full")
    again = tiny.reward_trainer("out", trainer={"processing_class": None}, output_dir="again")
    assert again.score(tiny.pairs(5, 1))["chosen_reward"][:] == pytest.approx(expected, abs=1e-5)
    resumed = tiny.reward_trainer("base", **options)
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(trainer.model))


def save_encoder(kind):
    """As a masked language model, whose checkpoint has no pooler."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=tiny.VOCABULARY, initializer_range=0.3, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("encoder")
    tiny.tokenizer().save_pretrained("encoder")
    return transformers.AutoModelForSequenceClassification.from_pretrained("encoder", num_labels=1)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("kind", ["deberta-v2", "bert"])
def test_an_encoders_new_pooler_is_saved_with_its_adapter(kind, by_name):
    model, adapter = save_encoder(kind), peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
    trainer = tiny.reward_trainer("encoder" if by_name else model, trainer={"peft_config": adapter}, learning_rate=0.1)
    trainer.train()
    trainer.save_model()
    expected = trainer.score(tiny.pairs(5, 1))["chosen_reward"][:]
    assert score_pairs("out", None, tiny.pairs(5, 1))["chosen_reward"][:] == pytest.approx(expected, abs=1e-5)


def test_an_adapter_that_would_lose_a_new_pooler_is_refused():
    model = peft.get_peft_model(save_encoder("bert"), peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(ValueError, match=r"modules_to_save=\['bert.pooler.dense'\]"):
        tiny.reward_trainer(model)
    model.save_pretrained("adapter")
    with pytest.raises(ValueError, match="its rewards would be random"):
        score_pairs("adapter", None, tiny.pairs(2))


def test_a_margin_is_read_in_any_case():
    model, data = tiny.reward_model(), with_margins().rename_column("margin", "Margin")
    for rows in (data, tiny.reward_trainer().score(data)):
        tiny.assert_same_run(run(model, rows), run(model, with_margins()))


def test_a_model_without_a_padding_token_is_read_at_its_last():
    model, words = tiny.reward_model(pad_token_id=None), tiny.tokenizer()
    words.pad_token = words.eos_token
    table = score_pairs(model, None, tiny.pairs(3), processing_class=words)
    assert model.config.pad_token_id is None
    expected = [tiny.one_reward(model, row["prompt"] + row["chosen"]).item() for row in table]
    assert table["chosen_reward"][:] == pytest.approx(expected, abs=1e-5)


def test_a_subclass_written_for_trl_trains_and_evaluates():
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        chosen, rejected = (outputs := model(**inputs)).logits[:, 0].chunk(2)
        loss = torch.relu(1 - chosen + rejected).mean()
        return (loss, outputs) if return_outputs else loss

    ours, theirs = (
        type("Hinge", (base,), {"compute_loss": compute_loss}) for base in (RewardTrainer, trl.RewardTrainer)
    )
    model = tiny.reward_model()
    tiny.assert_same_run(run(model, cls=ours), run(model, cls=theirs, stock=True))
    loss = tiny.reward_trainer(model, cls=theirs, stock=True).evaluate(tiny.pairs())["eval_loss"]
    assert tiny.reward_trainer(model, cls=ours).evaluate(tiny.pairs())["eval_loss"] == pytest.approx(loss, abs=1e-5)


def test_trls_batch_gives_trls_loss_and_outputs():
    model = tiny.reward_model()
    ours, theirs = (tiny.reward_trainer(model, with_margins(), stock=stock) for stock in (False, True))
    batch = theirs.data_collator(list(theirs.train_dataset))
    (loss, outputs), expected = (each.compute_loss(model, dict(batch), return_outputs=True) for each in (ours, theirs))
    torch.testing.assert_close((loss, outputs.logits), (expected[0], expected[1].logits))


def test_on_a_gpus_kernels_in_bf16(gpu, cpu_bf16):
    model = tiny.reward_model()
    assert tiny.error(run(model, bf16=True)[0], run(model)[0]) < 0.05
    half = copy.deepcopy(model).bfloat16()
    table, exact = (
        tiny.reward_trainer(each, bf16=True).score(tiny.pairs()) for each in (half, copy.deepcopy(half).float())
    )
    assert table["margin"][:] == pytest.approx(exact["margin"][:], abs=2e-4)


def test_the_wrong_kind_of_model_is_refused():
    with pytest.raises(ValueError, match="no reward head"):
        tiny.reward_trainer(tiny.model())
    tiny.reward_model().save_pretrained("judge")
    for classifier in (tiny.reward_model(), "judge"):
        with pytest.raises(ValueError, match="use `RewardTrainer`"):
            tiny.build(classifier)
    with pytest.raises(ValueError, match="has no reference"):
        score_pairs(tiny.reward_model(), tiny.model(), tiny.pairs(), processing_class=tiny.tokenizer())
    with pytest.raises(ValueError, match="2 labels"):
        score_pairs(tiny.reward_model(num_labels=2), None, tiny.pairs(), processing_class=tiny.tokenizer())
    new_head = tiny.reward_model(architectures=["LlamaForCausalLM"])
    with pytest.raises(ValueError, match="neither train nor save"):
        tiny.reward_trainer(peft.get_peft_model(new_head, tiny.lora(task_type=None)))
