import copy
import importlib
import inspect
import math

import pytest
import tiny
import torch
import trl
from datasets import Dataset

from trl_dpo_ext import DPOTrainer, PairLogps, score_pairs, write_report
from trl_dpo_ext.losses import LOSSES, Comparison, log_odds

TRL_LOSSES = [name for name in LOSSES if f'"{name}"' in inspect.getsource(trl.DPOTrainer)]


def comparison(chosen, rejected, details=None, **settings):
    chosen, rejected = torch.tensor(chosen), torch.tensor(rejected)
    ones, zeros = torch.ones_like(chosen), torch.zeros_like(chosen)
    policy = PairLogps(chosen, rejected, ones, ones, details or {})
    return Comparison(policy, PairLogps(zeros, zeros, ones, ones), **settings)


@pytest.mark.parametrize(
    ("name", "smoothing", "expected"),
    [
        ("sigmoid", 0, 0.598139),
        ("sigmoid", 0.1, 0.618139),
        ("sigmoid_norm", 0.1, 0.618139),
        ("hinge", 0, 0.8),
        ("ipo", 0, 9),
    ],
)
def test_hand_worked_values_at_a_margin_of_a_fifth(name, smoothing, expected):
    loss = LOSSES[name].function(comparison([1.0], [-1.0], label_smoothing=smoothing))
    assert loss.item() == pytest.approx(expected, abs=2e-6)


def test_discopop_is_finite_far_on_the_wrong_side():
    assert LOSSES["discopop"].function(comparison([-1000.0], [0.0])).item() == pytest.approx(100)


def test_all_of_trls_losses_are_compared():
    assert len(TRL_LOSSES) == 16


@pytest.mark.parametrize("name", TRL_LOSSES)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_loss_matches_trl(name, weighted):
    policy = tiny.model()
    smoothing = 0.1 if LOSSES[name].takes_smoothing and "sigmoid" not in name else 0.0
    options = {"loss_type": name, "label_smoothing": smoothing, "use_weighting": weighted}
    if weighted and name.startswith("aot"):
        with pytest.raises(NotImplementedError, match="WPO"):
            tiny.build(**options)
    else:
        tiny.assert_matches_trl(policy, tiny.nudged(policy), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
        {"f_divergence_type": "forward_kl"},
        {"f_divergence_type": "js_divergence", "loss_type": "ipo"},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3, "loss_type": "hinge"},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0},
        {"ld_alpha": 0.3, "loss_type": ["sigmoid", "sft"]},
        {"ld_alpha": 0.0, "use_weighting": True},
        {"loss_type": "udpo"},
        {"loss_type": "discopop", "discopop_tau": 0.5, "beta": 0.4},
        {"loss_type": "aot", "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_every_option_matches_trl(options):
    policy = tiny.model()
    tiny.assert_matches_trl(policy, tiny.nudged(policy), **options)


@pytest.mark.parametrize(
    ("loss", "count", "size", "accumulated"), [("sigmoid", 5, 4, 2), ("sft", 8, 1, 8), ("sft", 7, 3, 3)]
)
def test_any_split_gives_the_gradient_of_one_batch(loss, count, size, accumulated):
    policy = tiny.model()
    common = policy, tiny.nudged(policy), tiny.pairs(count)
    split = tiny.run(*common, loss_type=loss, per_device_train_batch_size=size, gradient_accumulation_steps=accumulated)
    tiny.assert_same_run(split, tiny.run(*common, loss_type=loss, stock=True))


def test_a_loss_of_ones_own_keeps_the_tree():
    class Hinge(DPOTrainer):
        def dpo_loss(self, policy, reference):
            chosen = policy.chosen_logps - reference.chosen_logps
            rejected = policy.rejected_logps - reference.rejected_logps
            return torch.relu(1 - self.beta * (chosen - rejected))

    policy = tiny.model()
    reference = tiny.nudged(policy)
    theirs = tiny.run(policy, reference, loss_type="hinge", stock=True)
    seen = tiny.count_tokens(policy)
    tiny.assert_same_run(
        tiny.run(policy, reference, cls=Hinge, per_device_train_batch_size=1, gradient_accumulation_steps=8), theirs
    )
    assert len(seen) == 2  # One pass measures the memory, and one is the step.


def test_plackett_luce_by_hand():
    # Rewards 2, 1 and 0, in the order of the ranking.
    details = {"new_winner": torch.tensor([True, False, True]), "row_share": torch.full((3,), 1 / 3)}
    losses = LOSSES["plackett_luce"].function(comparison([2.0, 2.0, 1.0], [1.0, 0.0, 0.0], details, beta=1.0))
    expected = -math.log(math.e**2 / (math.e**2 + math.e + 1) * math.e / (math.e + 1))
    assert losses.mean().item() == pytest.approx(expected, abs=1e-6)


def test_plackett_luce_is_the_sigmoid_loss_for_two_answers():
    policy = tiny.model()
    common = policy, tiny.nudged(policy)
    tiny.assert_same_run(tiny.run(*common, loss_type="plackett_luce"), tiny.run(*common, stock=True))


RANKED = [
    {"prompt": "Q: one?", "completions": ["aa", "abc", "b", "cccc"], "scores": [3, 1, 1, 0]},
    {"prompt": "Q: two?", "completions": ["x", "yy"], "scores": [0, 5]},
    {"prompt": "Q: tied?", "completions": ["x", "yy"], "scores": [1, 1]},
]


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("loss", ["sigmoid", "plackett_luce"])
def test_ranked_rows_against_one_sequence_at_a_time(loss, tree):
    policy, encode = tiny.model(), tiny.tokenizer().encode
    reference = tiny.nudged(policy)
    change, logs = tiny.run(policy, reference, Dataset.from_list(RANKED), loss_type=loss, prefix_tree=tree)
    total = 0
    for row in RANKED[:2]:
        tokens = [(encode(row["prompt"]), encode(answer + "</s>")) for answer in row["completions"]]
        rewards = torch.stack(
            [0.1 * (tiny.one_logp(policy, *t) - tiny.one_logp(reference, *t).detach()) for t in tokens]
        )
        scores = torch.tensor(row["scores"])
        beats = scores[:, None] > scores
        if loss == "sigmoid":
            total += -torch.nn.functional.logsigmoid(rewards[:, None] - rewards)[beats].mean() / 2
        else:
            total += (
                sum(
                    torch.cat([r[None], rewards[below]]).logsumexp(0) - r
                    for r, below in zip(rewards, beats, strict=True)
                )
                / 2
            )
    total.backward()
    assert logs[0]["loss"] == pytest.approx(total.item(), abs=1e-5)
    assert tiny.error(-change, torch.cat([p.grad.flatten() for p in policy.parameters()])) < 1e-4


def lengths_two_and_four(**settings):
    policy = PairLogps(*torch.tensor([[-2.0], [-6.0], [2], [4]]), {"chosen_nll": 2.0, "mean_chosen_length": 2.0})
    return Comparison(policy, PairLogps(*torch.tensor([[-1.9], [-5.0], [2], [4]])), **settings)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("simpo", {"beta": 2.0}, 0.474077),  # The rewards are -2 and -3, so this is -log sigmoid(1 - 0.5).
        ("simpo", {"beta": 2.0, "gamma": 1.0}, 0.693147),
        ("cpo", {}, 1.513015),  # -log sigmoid(0.4), plus 1 nat a token.
        ("orpo", {}, 1.040122),  # The odds are 1 / (e - 1) and 1 / (e^1.5 - 1): 1 + 0.1 * log(1 + 0.493520).
        ("dpop", {}, 0.919014),  # -log sigmoid(0.1 * (0.9 - 50 * 0.1)).
        ("dpop", {"penalty": 0.0}, 0.649159),
    ],
)
def test_hand_worked_values_with_lengths(name, settings, expected):
    assert LOSSES[name].function(lengths_two_and_four(**settings)).item() == pytest.approx(expected, abs=1e-5)


def test_dpop_is_dpo_while_the_chosen_answer_has_risen():
    risen = comparison([1.0], [-1.0])
    assert LOSSES["dpop"].function(risen) == LOSSES["sigmoid"].function(risen)


def test_orpo_is_finite_for_a_certain_answer():
    logps = torch.zeros(1, requires_grad=True)
    log_odds(logps, torch.ones(1), 0.1).backward()
    assert logps.grad.isfinite()


def experimental(kind, policy, **changes):
    module = importlib.import_module(f"trl.experimental.{kind.lower()}")
    args = getattr(module, f"{kind}Config")(**tiny.settings(remove_unused_columns=False, **changes))
    words = tiny.tokenizer()
    words.bos_token = None  # These trainers would add one.
    return getattr(module, f"{kind}Trainer")(
        copy.deepcopy(policy), args, train_dataset=tiny.pairs(), processing_class=words
    )


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.8}, {"cpo_alpha": 0.0}),
        ({"loss_type": "simpo", "beta": 2.0, "label_smoothing": 0.1}, {"cpo_alpha": 0.0}),
        ({"loss_type": ["simpo", "sft"], "beta": 2.0}, {"loss_type": "simpo"}),
        ({"loss_type": "cpo"}, {"loss_type": "sigmoid"}),
    ],
    ids=str,
)
def test_simpo_and_cpo_match_trls_cpo_trainer(ours, theirs):
    policy = tiny.model()
    stock = experimental("CPO", policy, **ours | theirs)
    stock.train()
    logs = stock.state.log_history[:1]
    result = tiny.run(policy, **ours)
    tiny.assert_same_run(result, (tiny.weights(stock.model) - tiny.weights(policy), logs))
    for key in ("rewards/chosen", "rewards/margins", "rewards/accuracies"):
        assert result[1][0][key] == pytest.approx(logs[0][key], abs=1e-4)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_orpos_odds_ratio_term_matches_trls_orpo_trainer():
    """TRL's other term is the likelihood of the prompt too, and here of the answer alone."""
    policy = tiny.model()
    stock = experimental("ORPO", policy, beta=0.3)
    chosen, rejected = stock.concatenated_forward(stock.model, next(iter(stock.get_train_dataloader())))[:2]
    (loss := -stock.odds_ratio_loss(chosen, rejected)[0].mean()).backward()
    change = -torch.cat([p.grad.flatten() for p in stock.model.parameters()]).cpu()
    ours = tiny.run(policy, loss_type=["orpo", "sft"], loss_weights=[1.0, -1.0], beta=0.3)
    tiny.assert_same_run(ours, (change, [{"loss": loss.item()}]))


@pytest.mark.parametrize("name", ["simpo", "orpo", "cpo"])
def test_without_a_reference_none_is_copied_hashed_or_run(name, monkeypatch):
    policy = tiny.model()
    seen = tiny.count_tokens(policy)
    for function in ("copy_model", "tensor_digests"):
        monkeypatch.setattr(f"trl_dpo_ext.reference.models.{function}", None)
    trainer = tiny.build(policy, loss_type=name, per_device_train_batch_size=3, gradient_accumulation_steps=3)
    trainer.train()
    assert len(seen) == 2 and trainer.ref_model is None  # One pass measures the memory, and one is the step.
    whole = tiny.run(tiny.model(), loss_type=name)[0]
    assert tiny.error(tiny.weights(policy) - tiny.weights(tiny.model()), whole) < 1e-4


@pytest.mark.parametrize(
    ("name", "reward"),
    [
        ("simpo", lambda logp, length: 2 * logp / length),
        ("cpo", lambda logp, length: 2 * logp),
        ("orpo", lambda logp, length: -math.log(math.exp(-logp / length) - 1)),
    ],
)
def test_a_saved_run_without_a_reference_is_scored_by_its_own_reward(name, reward):
    options = {"loss_type": name, "beta": 2.0, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}
    trainer = tiny.build(**options, max_steps=2)
    trainer.train()
    trainer.save_model()
    data = tiny.pairs(4, 1)
    expected = [reward(tiny.row_logps(trainer.model, row)[0], len(row["chosen"]) + 1) for row in data]
    for table in (trainer.score(data), score_pairs("out", None, data)):
        assert table["chosen_reward"][:] == pytest.approx(expected, abs=1e-4)
        assert "ref_chosen_logps" not in table.column_names and "Accuracy" in write_report(table, by="prompt").html
    assert trainer.evaluate(data)["eval_rewards/chosen"] == pytest.approx(sum(expected) / 4, abs=1e-4)
    resumed = tiny.build(**options, max_steps=2)
    resumed.train("out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(trainer.model))
    with pytest.raises(ValueError, match="trained without a reference"):
        tiny.build(max_steps=2).train("out/checkpoint-1")


def test_a_mixture_keeps_the_reference_that_one_of_its_losses_needs():
    policy = tiny.model()
    common = policy, tiny.nudged(policy)
    parts = [tiny.run(*common, loss_type=name)[0] for name in ("simpo", "dpop")]
    assert tiny.error(tiny.run(*common, loss_type=["simpo", "dpop"])[0], sum(parts)) < 1e-4
