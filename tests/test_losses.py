import inspect
import math

import pytest
import tiny
import torch
import trl
from datasets import Dataset

from trl_dpo_ext import DPOTrainer, PairLogps
from trl_dpo_ext.losses import LOSSES, Comparison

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
