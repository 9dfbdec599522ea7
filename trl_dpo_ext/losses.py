"""DPO's loss and its variants. Each takes a `Comparison`, and returns one loss for each pair.

In the paper, the chosen and rejected answers are y_w and y_l, the policy is pi_theta and the reference pi_ref.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .engine.pairs import PairLogps

# f'(policy / reference) as a function of the log-ratio and of alpha, from f-DPO (arXiv 2309.16240).
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda logratio, _: logratio,
    "forward_kl": lambda logratio, _: -torch.expm1(-logratio),
    "js_divergence": lambda logratio, _: math.log(2) + logsigmoid(logratio),
    "alpha_divergence": lambda logratio, alpha: (
        logratio if abs(alpha - 1) < 1e-6 else torch.expm1(((alpha - 1) * logratio).clamp(max=80)) / (alpha - 1)
    ),
}


@dataclass(frozen=True)
class Comparison:
    """The policy against the reference on some pairs, with the settings of the loss."""

    policy: PairLogps
    reference: PairLogps
    beta: float = 0.1
    label_smoothing: float = 0.0
    divergence: str = "reverse_kl"
    alpha: float = 0.5
    tau: float = 0.05
    gamma: float = 0.5  # SimPO's.
    penalty: float = 50.0  # DPOP's lambda.

    @property
    def chosen_reward(self) -> Tensor:
        """The chosen answer's implicit reward: beta * log(policy / reference), under the default divergence."""
        return self._reward(self.policy.chosen_logps - self.reference.chosen_logps)

    @property
    def rejected_reward(self) -> Tensor:
        return self._reward(self.policy.rejected_logps - self.reference.rejected_logps)

    @property
    def margin(self) -> Tensor:
        return self.chosen_reward - self.rejected_reward

    @property
    def margin_per_token(self) -> Tensor:
        lengths = self.policy.chosen_lengths.clamp(min=1), self.policy.rejected_lengths.clamp(min=1)
        return self.chosen_reward / lengths[0] - self.rejected_reward / lengths[1]

    def _reward(self, logratio: Tensor) -> Tensor:
        return self.beta * DIVERGENCES[self.divergence](logratio, self.alpha)


Loss = Callable[[Comparison], Tensor]
OwnReward = Callable[[Tensor, Tensor, float], Tensor]  # Of an answer's log-probability, its length and beta.


@dataclass(frozen=True)
class LossSpec:
    """A loss, and what the trainer has to know of it."""

    function: Loss
    takes_smoothing: bool = False
    couples_pairs: bool = False  # A pair's loss depends on the others in its micro-batch, which must stay together.
    token_mean: bool = False  # It is a mean over the tokens of the step, and not over its pairs.
    compares_rankings: bool = False
    needs_reference: bool = True
    reward: OwnReward | None = None  # What it compares in place of the implicit reward.


LOSSES: dict[str, LossSpec] = {}


def loss_type(reward: OwnReward | None = None, **traits: bool) -> Callable[[Loss], Loss]:
    """Makes a function a `loss_type` of its own name. `traits` are those of `LossSpec`."""

    def enter(function: Loss) -> Loss:
        assert function.__name__ not in LOSSES
        LOSSES[function.__name__] = LossSpec(function, reward=reward, **traits)
        return function

    return enter


@loss_type(takes_smoothing=True)
def sigmoid(c: Comparison) -> Tensor:
    """DPO (arXiv 2305.18290), equation 7: -log sigmoid(margin). With smoothing, conservative DPO.

    margin = beta * log(policy(chosen) / reference(chosen)) - beta * log(policy(rejected) / reference(rejected))
    """
    return bradley_terry(c.margin, c.label_smoothing)


def bradley_terry(margin: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy of sigmoid(margin) against a label that is wrong with probability `smoothing`."""
    loss = -logsigmoid(margin)
    return (1 - smoothing) * loss - smoothing * logsigmoid(-margin) if smoothing else loss


@loss_type(takes_smoothing=True)
def sigmoid_norm(c: Comparison) -> Tensor:
    return bradley_terry(c.margin_per_token, c.label_smoothing)


@loss_type()
def hinge(c: Comparison) -> Tensor:
    return torch.relu(1 - c.margin)


@loss_type()
def ipo(c: Comparison) -> Tensor:
    """IPO (arXiv 2310.12036), equation 17, on log-ratios per token."""
    return ((c.margin_per_token - 0.5) / c.beta) ** 2


@loss_type(takes_smoothing=True)
def exo_pair(c: Comparison) -> Tensor:
    """EXO (arXiv 2402.00856), equation 16: the KL from the policy's preference to the smoothed label."""
    wins, loses = logsigmoid(c.margin), logsigmoid(-c.margin)
    return wins.exp() * (wins - math.log1p(-c.label_smoothing)) + loses.exp() * (loses - math.log(c.label_smoothing))


@loss_type()
def nca_pair(c: Comparison) -> Tensor:
    return -logsigmoid(c.chosen_reward) - (logsigmoid(-c.chosen_reward) + logsigmoid(-c.rejected_reward)) / 2


@loss_type(takes_smoothing=True)
def robust(c: Comparison) -> Tensor:
    """Unbiased when labels are flipped with probability `label_smoothing`."""
    flipped = c.label_smoothing
    return (flipped * logsigmoid(-c.margin) - (1 - flipped) * logsigmoid(c.margin)) / (1 - 2 * flipped)


@loss_type()
def bco_pair(c: Comparison) -> Tensor:
    return -logsigmoid(c.chosen_reward) - logsigmoid(-c.rejected_reward)


@loss_type()
def sppo_hard(c: Comparison) -> Tensor:
    """SPPO (arXiv 2405.00675), equation 4.7, with win probabilities of 1 and 0."""
    return ((c.chosen_reward - 0.5) ** 2 + (c.rejected_reward + 0.5) ** 2) / c.beta**2


@loss_type(takes_smoothing=True, couples_pairs=True)
def aot(c: Comparison) -> Tensor:
    """Compares the policy's and the reference's margins quantile by quantile."""
    policy, reference = ((x.chosen_logps - x.rejected_logps).sort().values for x in (c.policy, c.reference))
    return bradley_terry(c.beta * (policy - reference), c.label_smoothing)


@loss_type(takes_smoothing=True, couples_pairs=True)
def aot_unpaired(c: Comparison) -> Tensor:
    return bradley_terry(c.chosen_reward.sort().values - c.rejected_reward.sort().values, c.label_smoothing)


@loss_type()
def apo_zero(c: Comparison) -> Tensor:
    """APO (arXiv 2408.06266), equation 7."""
    return torch.sigmoid(-c.chosen_reward) + torch.sigmoid(c.rejected_reward)


@loss_type()
def apo_down(c: Comparison) -> Tensor:
    """APO (arXiv 2408.06266), equation 8."""
    return torch.sigmoid(c.chosen_reward) + torch.sigmoid(-c.margin)


@loss_type()
def discopop(c: Comparison) -> Tensor:
    """DiscoPOP (arXiv 2406.08414), equation 5."""
    blend = c.margin / c.tau
    # The second term is a product taken in log space: exp(-margin) alone overflows where its weight is zero.
    return -torch.sigmoid(-blend) * logsigmoid(c.margin) + torch.exp(logsigmoid(blend) - c.margin)


@loss_type(token_mean=True, needs_reference=False)
def sft(c: Comparison) -> Tensor:
    """Scaled so that the mean over a step's pairs is the mean over its chosen tokens."""
    return c.policy.details["chosen_nll"] / c.policy.details["mean_chosen_length"]


@loss_type(takes_smoothing=True)
def udpo(c: Comparison) -> Tensor:
    """UDPO (arXiv 2607.03248), equation 14, scaled to a largest slope of 1."""
    odds = c.label_smoothing / (1 - c.label_smoothing)
    if not odds:
        return -logsigmoid(c.margin)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * torch.logaddexp(logsigmoid(c.margin), math.log(odds) + logsigmoid(-c.margin))


@loss_type(compares_rankings=True)
def plackett_luce(c: Comparison) -> Tensor:
    """DPO's Plackett-Luce loss (appendix A.3): each answer against all that rank below it, summed over the row.

    An answer's term is log(1 + sum of exp(-margin)) over the pairs that it wins, and is shared out among them.
    """
    winner = c.policy.details["new_winner"].cumsum(0) - 1
    exponent, zeros = -c.margin, torch.zeros_like(c.margin)
    peak = zeros.scatter_reduce(0, winner, exponent.detach(), "amax")
    terms = peak + torch.exp(-peak).index_add(0, winner, torch.exp(exponent - peak[winner])).log()
    share_of_row = zeros.index_add(0, winner, c.policy.details["row_share"])
    return terms[winner] / share_of_row[winner].clamp(min=1e-9)


@loss_type(takes_smoothing=True)
def dpop(c: Comparison) -> Tensor:
    """DPO-Positive (arXiv 2402.13228), equation 3: the margin shrinks by what the chosen answer has lost."""
    lost = torch.relu(c.reference.chosen_logps - c.policy.chosen_logps)
    return bradley_terry(c.margin - c.beta * c.penalty * lost, c.label_smoothing)


# Losses without a reference. Each has a reward of its own.


def summed_logps(logps: Tensor, lengths: Tensor, beta: float) -> Tensor:
    return beta * logps


def mean_logps(logps: Tensor, lengths: Tensor, beta: float) -> Tensor:
    return beta * logps / lengths.clamp(min=1)


def log_odds(logps: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """log(p / (1 - p)), where p is the geometric mean of the tokens' probabilities."""
    log_p = mean_logps(logps, lengths, 1.0).clamp(max=-1e-7)  # Rounding can make p exactly 1.
    return log_p - torch.log(-torch.expm1(log_p))


def own_margin(c: Comparison, reward: OwnReward) -> Tensor:
    chosen = reward(c.policy.chosen_logps, c.policy.chosen_lengths, c.beta)
    rejected = reward(c.policy.rejected_logps, c.policy.rejected_lengths, c.beta)
    return chosen - rejected


@loss_type(mean_logps, needs_reference=False, takes_smoothing=True)
def simpo(c: Comparison) -> Tensor:
    """SimPO (arXiv 2405.14734), equation 6."""
    return bradley_terry(own_margin(c, mean_logps) - c.gamma, c.label_smoothing)


@loss_type(log_odds, needs_reference=False)
def orpo(c: Comparison) -> Tensor:
    """ORPO (arXiv 2403.07691), equation 6, with beta for its lambda."""
    return sft(c) - c.beta * logsigmoid(own_margin(c, log_odds))


@loss_type(summed_logps, needs_reference=False, takes_smoothing=True)
def cpo(c: Comparison) -> Tensor:
    """CPO (arXiv 2401.08417): the preference term, plus the negative log-likelihood of the chosen answer."""
    return bradley_terry(own_margin(c, summed_logps), c.label_smoothing) + sft(c)


def own_reward(names: list[str]) -> OwnReward | None:
    """The reward that is logged in a run without a reference. None if the run has one, as "sft" alone does in TRL."""
    if any(LOSSES[name].needs_reference for name in names):
        return None
    return next((LOSSES[name].reward for name in names if LOSSES[name].reward), None)


def reward_model_loss(chosen: Tensor, rejected: Tensor, wanted_margin: Tensor, centering: float) -> Tensor:
    """The DPO paper's equation 2. It sees only differences, so `centering` pulls the rewards' sum to zero."""
    return -logsigmoid(chosen - rejected - wanted_margin) + centering * (chosen + rejected) ** 2


def couples_pairs(names: list[str], weighted: bool) -> bool:
    return any(LOSSES[name].couples_pairs or (weighted and LOSSES[name].token_mean) for name in names)


def mixed_loss(c: Comparison, names: list[str], weights: list[float], weighted: bool) -> Tensor:
    """The weighted sum of the named losses. `weighted` turns on WPO."""
    terms = []
    for name, weight in zip(names, weights, strict=True):
        loss = LOSSES[name].function(c)
        if weighted and LOSSES[name].token_mean:  # In TRL each pair's weight applies to the batch's token mean.
            loss = mean_over_rows(loss, c.policy)
        terms.append(weight * loss * c.policy.details["wpo_weight"] if weighted else weight * loss)
    return torch.stack(terms).sum(0)


def mean_over_rows(losses: Tensor, policy: PairLogps) -> Tensor:
    shares = policy.details["row_share"]
    return (losses * shares).sum() / shares.sum().clamp(min=1)


def router_balance(policy: PairLogps) -> Tensor:
    """The load-balancing loss of a mixture of experts (arXiv 2101.03961, equation 4)."""
    if "router_load" not in policy.details:
        return policy.chosen_logps.new_zeros(())
    sent, probability = policy.details["router_load"].sum(0)
    tokens = probability.detach().sum().clamp(min=1)
    return len(sent) * (sent * probability).sum() / tokens**2
