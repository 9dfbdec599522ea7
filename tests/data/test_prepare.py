import json
import random

import pytest
import tiny
import tokenizers
import transformers
from datasets import Dataset

from trl_dpo_ext import load_preferences
from trl_dpo_ext.data.check import marked_example
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.data.prepare import Limits, prepare
from trl_dpo_ext.data.turns import DataError

IDS = ["prompt_ids", "chosen_ids", "rejected_ids"]


def turn(role, content):
    return {"role": role, "content": content}


ASK, GOOD, BAD, SYSTEM = (
    turn("user", "Hi?"),
    turn("assistant", "Yes"),
    turn("assistant", "No"),
    turn("system", "Be kind"),
)
CHAT = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}
PLAIN = {"prompt": "Hi?", "chosen": "Yes", "rejected": "No"}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def prepared(rows, max_length=1024, tokenizer=None):
    return prepare(Dataset.from_list(rows), tokenizer or tiny.tokenizer(), Limits(max_length), "train")


def texts(row):
    return [tiny.tokenizer().decode(prepared([row])[0][0][name]) for name in IDS]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN,
        CHAT,
        CHAT | {"tools": json.dumps(TOOLS)},
        CHAT | {"tools": TOOLS},
        CHAT | {"chat_template_kwargs": {"tools": TOOLS}},
        {"prompt": "<s>Hi", "chosen": "", "rejected": "é</s>"},
        {"chosen": "The sky is blue", "rejected": "The sky is green"},
        {"chosen": "The sky is blue", "rejected": "The sky is black"},
        {"chosen": "The sky", "rejected": "The sky is"},
        {"chosen": [SYSTEM, ASK, GOOD, ASK, GOOD], "rejected": [SYSTEM, ASK, GOOD, ASK, BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, GOOD]},
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_rows_that_trl_reads_correctly_give_its_tokens(row, stream):
    data = Dataset.from_list([row])
    theirs = tiny.build(None, tiny.model(), data, stock=True).train_dataset[0]
    ours = next(
        iter(prepare(data.to_iterable_dataset() if stream else data, tiny.tokenizer(), Limits(1024), "train")[0])
    )
    assert [ours[name] for name in IDS] == [theirs[name] for name in IDS]


def sharegpt(role, value):
    return {"from": role, "value": value}


@pytest.mark.parametrize(
    ("row", "same_as"),
    [
        ({"prompt": "Hi?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]}, CHAT),
        ({"prompt": [ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT),
        ({"prompt": "Hi?", "chosen": [GOOD], "rejected": [BAD]}, CHAT),
        ({"prompt": [ASK], "chosen": "Yes", "rejected": "No"}, CHAT),
        (
            {
                "conversations": [sharegpt("human", "Hi?")],
                "chosen": sharegpt("gpt", "Yes"),
                "rejected": sharegpt("gpt", "No"),
            },
            CHAT,
        ),
        (
            {"input": {"messages": [ASK], "tools": TOOLS}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
            CHAT | {"tools": TOOLS},
        ),
        ({"instruction": "Hi?", "input": "", "chosen": "Yes", "rejected": "No"}, CHAT),
        (
            {"instruction": "Hi?", "input": "x", "chosen": "Yes", "rejected": "No"},
            CHAT | {"prompt": [turn("user", "Hi?\n\nx")]},
        ),
        ({"system": "Be kind", "question": "Hi?", "chosen": "Yes", "rejected": "No"}, CHAT | {"prompt": [SYSTEM, ASK]}),
        ({"question": "Hi?", "chosen": "Yes", "rejected": "No"}, PLAIN),
        ({"question": "Hi?", "chosen": "Hi?Yes", "rejected": "Hi?No"}, PLAIN),
        ({"system": "", "question": None, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT),
        (PLAIN | {"completions": ["a", "b"], "scores": [0, 1]}, PLAIN),
        (CHAT | {"chosen": [turn("model", "Yes")], "rejected": [turn("Assistant", "No")]}, CHAT),
        (CHAT | {"chosen": [turn("assistant", [{"type": "text", "text": t} for t in ("Y", "es")])]}, CHAT),
        (PLAIN | {"system": "Be kind"}, CHAT | {"prompt": [SYSTEM, ASK]}),
        (CHAT | {"prompt": [SYSTEM, ASK], "system": "Be kind"}, CHAT | {"prompt": [SYSTEM, ASK]}),
        ({"system": "Be kind", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}, CHAT | {"prompt": [SYSTEM, ASK]}),
        (PLAIN | {"history": [["Hi?", "No"]], "system": "Be kind"}, CHAT | {"prompt": [SYSTEM, ASK, BAD, ASK]}),
        (
            {"question": "Hi?", "history": [ASK, BAD], "chosen": "Yes", "rejected": "No"},
            CHAT | {"prompt": [ASK, BAD, ASK]},
        ),
        (PLAIN | {"input": "x y", "context": "So."}, PLAIN | {"prompt": "So.\n\nHi?\n\nx y"}),
        (
            PLAIN | {"prompt": "<s>Be kind Hi?", "system": "Be kind", "question": "Hi?"},
            PLAIN | {"prompt": "<s>Be kind Hi?"},
        ),
        ({"messages": [ASK, GOOD], "chosen": "Yes", "rejected": "No"}, CHAT),
        (PLAIN | {"query": "q-17", "messages": [ASK, GOOD]}, PLAIN),
        (PLAIN | {"input": "Hi"}, PLAIN | {"prompt": "Hi?\n\nHi"}),
        (PLAIN | {"prompt": "Hi?\n1", "input": "1"}, PLAIN | {"prompt": "Hi?\n1"}),
        (PLAIN | {"input": "<user> Hi?", "context": "[]", "question": "Hello there?"}, PLAIN),
        (PLAIN | {"context": [{"age": 41}]}, PLAIN | {"prompt": '[{"age": 41}]\n\nHi?'}),
        (PLAIN | {"context": [ASK, BAD, ASK]}, CHAT | {"prompt": [ASK, BAD, ASK]}),
        (CHAT | {"messages": [SYSTEM, ASK, turn("assistant", "Some other answer")]}, CHAT),
        ({"chosen": [ASK | {"id": 1}, GOOD | {"id": 2}], "rejected": [ASK | {"id": 3}, BAD | {"id": 4}]}, CHAT),
        (
            CHAT | {"chosen": sharegpt("gpt", "") | {"tool_calls": [{"name": "f", "arguments": "{}"}]}},
            CHAT | {"chosen": [turn("assistant", '[{"name": "f", "arguments": {}}]')]},
        ),
        ({"Prompt": "Hi?", " CHOSEN": "Yes", "Rejected": "No"}, PLAIN),
    ],
)
def test_other_layouts(row, same_as):
    assert texts(row) == texts(same_as)


@pytest.mark.parametrize("from_file", [False, True])
def test_answers_that_happen_to_open_with_the_question_keep_it_as_their_prompt(from_file):
    rows = [
        {"question": "2+2", "chosen": "2+2 = 4", "rejected": "2+2 = 5"},
        {"question": "Hi?", "chosen": "Yes", "rejected": "No"},
    ]
    data = Dataset.from_list(rows)
    if from_file:
        data.to_json("pairs.jsonl")
        data = load_preferences("pairs.jsonl")
    row = prepare(data, tiny.tokenizer(), Limits(None), "train")[0][0]
    assert [tiny.tokenizer().decode(row[name]) for name in ("prompt_ids", "chosen_ids")] == ["2+2", "2+2 = 4</s>"]


def test_one_odd_row_does_not_put_the_question_into_every_answer():
    rows = [{"question": "Hi?", "chosen": "Hi?Yes", "rejected": "Hi?No"}] * 2
    data = Dataset.from_list([*rows, rows[0] | {"question": "Hi ?"}])
    row = prepare(data, tiny.tokenizer(), Limits(None), "train")[0][0]
    assert [tiny.tokenizer().decode(row[name]) for name in ("prompt_ids", "chosen_ids")] == ["Hi?", "Yes</s>"]


def test_answers_without_a_prompt_are_whole_and_fully_scored():
    expected = ["<s>", "Yes it is </s>", "No it is not</s>"]
    row = {"chosen": "Yes it is ", "rejected": "No it is not"}
    assert texts(row) == texts(row | {"prompt": ""}) == expected


def test_tokenized_rows_are_used_as_they_are():
    row = {"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]}
    policy = tiny.model()
    (scores,) = tiny.build(policy, data=Dataset.from_list([row])).score([row])
    assert scores["rejected_logps"] == pytest.approx(tiny.one_logp(policy, [5, 6], [8, 9]).item(), abs=1e-5)


@pytest.mark.parametrize("last_turn_differs", [False, True])
def test_only_the_assistants_tokens_are_scored(last_turn_differs):
    tokenizer = tiny.tokenizer()
    if last_turn_differs:
        marker = "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content"
        tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.content", marker)
    data, _ = prepared([CHAT | {"chosen": [turn("assistant", "call"), turn("tool", "42"), GOOD]}], tokenizer=tokenizer)
    last = "(think)Yes" if last_turn_differs else "Yes"
    expected = f"<s>assistant\n[[call</s>]]<s>tool\n42</s><s>assistant\n[[{last}</s>]]\n"
    assert expected in marked_example(group_from_row(data[0], None), tokenizer)
    assert (
        tiny.build(trainer={"processing_class": tokenizer}).score(data)[0]["chosen_tokens"]
        == len("call") + len(last) + 2
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([PLAIN, PLAIN | {"chosen": None}], "Row 1: `chosen` is missing"),
        ([CHAT, CHAT | {"prompt": None}], "Row 1: `prompt` is missing"),
        ([CHAT, CHAT | {"rejected": [turn("assistant", None)]}], "Row 1: a message in `rejected` has no content"),
        ([CHAT, CHAT | {"rejected": []}], "Row 1: an answer is an empty list"),
        ([CHAT, CHAT | {"chosen": [ASK]}], r"Row 1: an answer has only the roles \['user'\]"),
        ([{"prompt_ids": [5], "chosen_ids": [], "rejected_ids": [6]}], "Row 0: an answer has no token to score"),
        (
            [{"prompt": "p", "completions": ["a"] * 4096, "scores": [1] * 4096}],
            "Row 0: it has 4,096 answers.*limit is 256",
        ),
        ([{"prompt_ids": [5], "completions_ids": [[6]] * 4096, "scores": [1] * 4096}], "Row 0: .*limit of 256"),
        ([PLAIN | {"tools": TOOLS}], "Row 0: it has `tools`.*chat=True"),
        ([CHAT | {"prompt": [SYSTEM, ASK], "system": "Be rude"}], "Row 0: it has two system prompts"),
        ([PLAIN | {"instruction": "Be brief"}], "Row 0: both `prompt` and `instruction`"),
        ([{"prompt": "Read this. Hi?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}], "Row 0: its `prompt` has text"),
        ([PLAIN | {"history": "[['a', 'b']]"}], "Row 0: `history` .* is not JSON"),
        ([{"info": 1, "summaries": 2, "choice": 0}], 'Row 0: .*layout "OpenAI.s summaries"'),
        ([], "no rows"),
        ([PLAIN | {"prompt": "x" * 2000}], "No row of the train dataset is left.*prompt fills max_length"),
        ([PLAIN | {"chosen": "x" * 2_000_001}], "Row 0: .*limit of 2,000,000"),
        ([{"instruction": "Be brief", "question": "Hi?", "chosen": "a", "rejected": "b"}], "`instruction`.*`question`"),
        ([{"a": 1, "b": 2}], r"Unknown layout, with the columns \['a', 'b'\]"),
        ([{"messages": [ASK], "label": True}], "not pairs"),
        ([{"task": "Say yes", "chosen": "Yes", "rejected": "No"}], r"no prompt.*\['task'\]"),
        ([{"prompt": "p", "completions": ["a", "b"], "scores": [1]}], "Row 0: `scores` must be a list with one number"),
        ([{"prompt_ids": [5], "chosen_ids": [999], "rejected_ids": [6]}], "Row 0: .*outside the model's vocabulary"),
        ([PLAIN | {"ref_chosen_logps": None, "ref_rejected_logps": -1.0}], "Row 0: `ref_chosen_logps` is None"),
        ([PLAIN, PLAIN | {"chosen": "x" * 300}], "Row 1: .*max_length=1024, and the model has 256 positions"),
    ],
)
def test_errors_give_the_row_and_the_cause(rows, message):
    with pytest.raises(DataError, match=message):
        tiny.build(tiny.model("gpt2"), data=Dataset.from_list(rows))


def test_a_chat_that_the_template_refuses_is_named():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + tiny.TEMPLATE
    )
    with pytest.raises(DataError, match="Row 1: the chat template refuses it .no system"):
        prepared([CHAT, CHAT | {"prompt": [SYSTEM, ASK]}], tokenizer=tokenizer)


def test_a_role_that_the_model_plays_is_scored():
    assert texts(CHAT | {"chosen": [turn("narrator", "Yes")]})[1] == "narrator\nYes</s>"


def test_text_that_ends_in_its_end_token_gets_no_second():
    assert texts(PLAIN | {"chosen": "Yes</s>\n"})[1] == "Yes</s>\n"


def test_edited_text_wins_over_old_tokens():
    edited = tiny.build(data=Dataset.from_list([PLAIN])).train_dataset.map(lambda _: {"chosen": "Maybe"})
    assert tiny.tokenizer().decode(tiny.build(data=edited).train_dataset[0]["chosen_ids"]) == "Maybe</s>"
    scored = tiny.build(data=Dataset.from_list([PLAIN]), precompute_ref_log_probs=True).train_dataset
    scored = scored.remove_columns("_ref_logps_precomputed")
    assert len(tiny.build(data=scored).train_dataset) == 1
    with pytest.raises(DataError, match="Row 0: its text or the tokenizer has changed since `ref_chosen_logps`"):
        tiny.build(data=scored.map(lambda _: {"chosen": "Maybe"}))


@pytest.mark.parametrize("step", [1, -1])
def test_a_rows_reading_does_not_depend_on_its_place(step):
    ordinary = [{"question": "Hi?", "chosen": "Yes", "rejected": "No"}] * 100
    repeating = [{"question": "Why?", "chosen": "Why? So", "rejected": "Why? No"}] * 3
    data = prepared((ordinary + repeating)[::step])[0]
    read = {tuple(tiny.tokenizer().decode(row[name]) for name in IDS[:2]) for row in data}
    assert read == {("Hi?", "Yes</s>"), ("Why?", " So</s>")}


def test_a_system_prompt_in_one_row_makes_all_rows_chats():
    data = prepared([PLAIN | {"system": ""}] * 200 + [PLAIN | {"system": "Be kind"}])[0]
    assert tiny.tokenizer().decode(data[0]["prompt_ids"]) == texts(CHAT)[0]


@pytest.mark.parametrize("family", ["bart", "t5"])
@pytest.mark.parametrize("by_name", [False, True])
def test_an_encoder_decoder_model_is_refused(family, by_name):
    sizes = {"vocab_size": 260, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_layers": 1}
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained("model")
    with pytest.raises(ValueError, match="is an encoder-decoder model"):
        tiny.build("model" if by_name else model)


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_sampling_by_length(strategy):
    data = Dataset.from_list([PLAIN | {"chosen": "x" * (3 + 7 * i % 16)} for i in range(16)])
    trainer = tiny.build(data=data, train_sampling_strategy=strategy, per_device_train_batch_size=4, max_steps=4)
    batches = [[len(g.scored[0]) - 1 for g in batch["pack"].groups] for batch in trainer.get_train_dataloader()]
    assert sorted(sum(batches, [])) == list(range(3, 19))
    assert strategy != "group_by_length" or all(b[1:] == sorted(b[1:], reverse=True) for b in batches), batches
    assert trainer.train().global_step == 4


@pytest.mark.parametrize(
    "options", [{}, {"lstrip": True}, {"rstrip": True}, {"normalized": True}, {"single_word": True}]
)
@pytest.mark.parametrize("metaspace", [False, True])
def test_a_prompt_that_is_encoded_once_gives_the_tokens_of_whole_chats(options, metaspace):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = (
        tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        if metaspace
        else tokenizers.pre_tokenizers.ByteLevel()
    )
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(["a", "b", " ", "\n", "<s>", "</s>", "<s>x"], k=rng.randint(1, 8)))

    core.train_from_iterator(["user assistant ab ba\n<s></s>x"], tokenizers.trainers.BpeTrainer(show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=tiny.TEMPLATE)
    marks = [tokenizers.AddedToken(mark, special=True, **{"normalized": False} | options) for mark in ("<s>", "</s>")]
    tokenizer.add_tokens(marks, special_tokens=True)
    rows = [
        {
            "prompt": [turn("user", text())],
            "chosen": [turn("assistant", text())],
            "rejected": [turn("assistant", text())],
        }
        for _ in range(50)
    ]
    for row in prepared(rows, tokenizer=tokenizer)[0]:
        for side in ("chosen", "rejected"):
            whole = tokenizer.apply_chat_template(row["prompt"] + row[side], return_dict=False)
            assert row["prompt_ids"] + row[f"{side}_ids"] == whole
