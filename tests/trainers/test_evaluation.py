import numpy as np
import pytest
import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def figures(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("runtime", "second", "time"))}


@pytest.mark.parametrize(
    ("family", "loss"), [("llama", "sigmoid"), ("llama", ["sft", "aot"]), ("mixtral", "ipo"), ("bloom", "sigmoid")]
)
def test_metrics_are_those_of_one_batch_at_any_batch_size(family, loss):
    policy, data = tiny.model(family), tiny.pairs(17, seed=3)

    def evaluate(size, **options):
        trainer = tiny.build(policy, tiny.nudged(policy), loss_type=loss, per_device_eval_batch_size=size, **options)
        return figures(trainer.evaluate(data))

    results = [evaluate(size, ref_store="off") for size in (1, 4, 16)]
    for result in results[1:]:
        assert result == pytest.approx(results[0], rel=1e-5, abs=1e-5)
    theirs = evaluate(17, stock=True)
    assert {name: results[0][name] for name in theirs} == pytest.approx(theirs, rel=1e-5, abs=1e-5)


def test_training_logs_do_not_depend_on_accumulation():
    policy = tiny.model()
    common = policy, tiny.nudged(policy), tiny.pairs(7)
    split = tiny.run(*common, per_device_train_batch_size=3, gradient_accumulation_steps=3)[1]
    assert split[0] == pytest.approx(tiny.run(*common)[1][0], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("bf16", [False, True])
def test_an_untrained_policy_ties_even_with_scores_from_other_packs(cpu_bf16, bf16):
    trainer = tiny.build(bf16=bf16)
    for row in tiny.rows(12):
        trainer.score([row])
    metrics = trainer.evaluate(tiny.pairs(12))
    assert [metrics[f"eval_bt/{name}"] for name in ("accuracy", "tie_rate", "chosen_fell")] == [0.5, 1, 0]
    assert metrics["eval_bt/nll"] == pytest.approx(metrics["eval_loss"], abs=1e-6)


def test_the_strict_accuracy_of_an_untrained_policy_is_trls():
    assert tiny.build().evaluate(tiny.pairs())["eval_rewards/accuracies"] == 0


def test_predict_and_compute_metrics_see_every_row_once_in_order():
    policy, data, seen = tiny.model(), tiny.pairs(10), []

    def compute_metrics(prediction):
        logits, labels = prediction
        seen.append((logits, labels))
        return {"rows": len(logits)}

    options = {"trainer": {"compute_metrics": compute_metrics}, "reference": tiny.nudged(policy)}
    trainer = tiny.build(policy, per_device_eval_batch_size=4, **options)
    before = figures(trainer.evaluate(data))
    output = trainer.predict(data)
    assert before["eval_rows"] == output.metrics["test_rows"] == 20
    assert output.metrics["test_rewards/accuracies"] == before["eval_rewards/accuracies"]
    trainer.predict(tiny.pairs(5, seed=9))
    assert figures(trainer.evaluate(data)) == before

    tiny.build(policy, per_device_eval_batch_size=10, stock=True, **options).evaluate(data)
    logits, labels = seen[-1]
    real = labels > 0
    np.testing.assert_array_equal(output.label_ids[real], labels[real])
    np.testing.assert_allclose(output.predictions[real], logits[real], atol=1e-5)


def test_compute_metrics_pays_for_logits_only_if_it_reads_them():
    policy = tiny.model()
    trainer = tiny.build(policy, trainer={"compute_metrics": lambda p: {"last": p.scores["row"][-1]}})
    seen = tiny.count_tokens(policy)
    assert trainer.evaluate(tiny.pairs(10))["eval_last"] == 9
    assert len(seen) == 1


def test_batch_eval_metrics():
    calls = []

    def compute_metrics(prediction, compute_result):
        calls.append((len(prediction.predictions), compute_result))
        return {"calls": len(calls)}

    trainer = tiny.build(trainer={"compute_metrics": compute_metrics}, batch_eval_metrics=True)
    assert trainer.evaluate(tiny.pairs(10))["eval_calls"] == 2
    assert calls == [(16, False), (4, True)]


def test_several_eval_sets_a_stream_among_them():
    policy = tiny.model()
    sets = {"a": tiny.pairs(5, 1), "b": tiny.pairs(6, 2).to_iterable_dataset()}
    ours, theirs = (
        tiny.build(policy, tiny.nudged(policy), trainer={"eval_dataset": sets}, stock=stock) for stock in (False, True)
    )
    expected = figures(theirs.evaluate())
    for metrics in (ours.evaluate(), ours.evaluate(sets)):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("metric", "best"), [("bt/nll", min), ("bt/accuracy", max)])
def test_a_bt_metric_picks_the_best_model_and_reaches_tensorboard(tmp_path, metric, best):
    every_step = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options = {"metric_for_best_model": metric, "load_best_model_at_end": True, "report_to": "tensorboard"}
    trainer = tiny.build(trainer={"eval_dataset": tiny.pairs()}, **every_step, **options)
    trainer.train()
    values = [log[f"eval_{metric}"] for log in trainer.state.log_history if "eval_loss" in log]
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    assert [event.value for event in events.Scalars(f"eval/{metric}")] == pytest.approx(values)
    assert len(events.Scalars("train/bt/ece")) == 3
    assert trainer.state.best_metric == best(values) == pytest.approx(trainer.evaluate()[f"eval_{metric}"])


def test_records_stay_on_the_device_between_logs(monkeypatch):
    from trl_dpo_ext.metrics.records import Records

    trainer = tiny.build()
    pack = next(iter(trainer.get_train_dataloader()))["pack"]
    # A meta tensor has no values, so reading one on the host would fail.
    result = trainer.concatenated_forward(trainer.model, pack.as_batch()).map(lambda x: x.to("meta"))
    records = Records()
    records.add(pack, result, result)
    assert trainer.dpo_loss(*records.parts[0][:2]).device == torch.device("meta")
