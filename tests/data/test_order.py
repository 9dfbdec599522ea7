import pytest
import tiny
from datasets import Dataset

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.data.order import fill_steps
from trl_dpo_ext.data.prepare import Limits, prepare
from trl_dpo_ext.engine.packing import spread

BY_PROMPT = {
    "train_sampling_strategy": "group_by_prompt",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
}
DATA = Dataset.from_list([row | {"prompt": f"{i % 4} is a long prompt. " * 4} for i, row in enumerate(tiny.rows(16))])


def test_a_step_is_filled_with_a_prompt_that_fits():
    assert list(fill_steps([[0, 1, 2], [3, 4], [5], [6, 7], [8, 9, 10, 11, 12]], 4)) == [
        0,
        1,
        2,
        5,
        3,
        4,
        *range(6, 13),
    ]


def test_each_step_has_one_prompt_and_each_epoch_every_row_in_a_new_order():
    loader, epochs = tiny.build(data=DATA, **BY_PROMPT).get_train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([group.row for batch in loader for group in batch["pack"].groups])
        assert sorted(epochs[-1]) == list(range(16))
        assert all(len({row % 4 for row in epochs[-1][start : start + 4]}) == 1 for start in range(0, 16, 4))
    assert epochs[0] != epochs[1]


def test_a_resumed_run_keeps_the_order():
    options = {
        "data": DATA,
        "max_steps": 7,
        "learning_rate": 0.1,
        "save_strategy": "steps",
        "save_steps": 5,
        **BY_PROMPT,
    }
    whole, resumed = tiny.build(**options), tiny.build(**options)
    whole.train()
    resumed.train("out/checkpoint-5")
    assert tiny.error(tiny.weights(resumed.model), tiny.weights(whole.model)) < 1e-6


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="cannot do so for a stream"):
        tiny.build(data=DATA.to_iterable_dataset(), **BY_PROMPT)


def test_the_rows_of_a_prompt_go_to_one_rank_and_the_check_knows_the_saving():
    rows, check = prepare(DATA, tiny.tokenizer(), Limits(None), "train")
    groups = [group_from_row(row, None) for row in rows]
    assert [len({group.prompt_id for group in share}) for share in spread(groups, 2)] == [2, 2]
    assert check.saving_by_prompt() == pytest.approx(12 * 80 / sum(group.distinct for group in groups))


@pytest.mark.parametrize(("steps", "ahead"), [(4, True), (3, False)])
def test_the_reference_runs_a_repeated_prompt_once_unless_the_run_is_too_short_to_need_all_rows(steps, ahead):
    policy, options = tiny.model(), {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 0.1}
    reference = tiny.nudged(policy)
    expected, seen = tiny.run(policy, reference, DATA, stock=True, **options), tiny.count_tokens(reference)
    tiny.assert_same_run(tiny.run(policy, reference, DATA, **options), expected)
    answers = sum(len(row["chosen"] + row["rejected"]) for row in DATA)
    assert (sum(seen) <= 4 * 80 + answers) == ahead
