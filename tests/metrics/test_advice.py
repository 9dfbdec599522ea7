import pytest
import tiny
from datasets import Dataset


def warnings_of(caplog, chosen, rejected, **options):
    rows = [{"prompt": f"Q{i}:", "chosen": chosen(i), "rejected": rejected(i)} for i in range(128)]
    options = {"max_steps": 24, "per_device_train_batch_size": 16, "logging_steps": 4, **options}
    tiny.build(data=Dataset.from_list(rows), **options).train()
    return [record.message for record in caplog.records if "warning:" in record.message]


@pytest.mark.slow
def test_a_healthy_run_prints_none(caplog):
    assert warnings_of(caplog, lambda i: "a" * (2 + i % 3), lambda i: "b" * 3, learning_rate=0.1) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "rejected", "options", "message"),
    [
        (lambda i: "aa", lambda i: "bb", {"learning_rate": 1e-7}, "still at ln 2"),
        (
            lambda i: "aaaaaaaa",
            lambda i: "aaaaaaaaaaaa",
            {"loss_type": "apo_down", "learning_rate": 3.0},
            "less likely",
        ),
        (
            lambda i: "a" * (3 if i % 4 else 1),
            lambda i: "a" * (1 if i % 4 else 3),
            {"learning_rate": 0.02},
            "with length controlled",
        ),
    ],
)
def test_each_fault_is_named_once(caplog, chosen, rejected, options, message):
    (warning,) = warnings_of(caplog, chosen, rejected, **options)
    assert message in warning
