"""Per-pair records, kept on the device until they are needed, and the metrics that come from them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..engine.pairs import PairLogps
from ..losses import OwnReward
from ..parallel.ranks import Ranks
from ..types import Pack
from .bradley_terry import sigmoid
from .table import table_metrics

Table = dict[str, np.ndarray]  # The columns of a score table.
PLACE = ("row", "chosen_index", "rejected_index", "prompt_id", "counted")


@dataclass
class Scored:
    """Pairs from all ranks, on the host, in the order of their rows."""

    policy: PairLogps
    reference: PairLogps
    place: dict[str, np.ndarray]

    def as_one_batch(self, device: torch.device) -> tuple[PairLogps, PairLogps]:
        """The policy's and the reference's results as if all pairs had been one step."""
        policy, reference = (x.map(lambda values: values.to(device)) for x in (self.policy, self.reference))
        shares = policy.details["row_share"]
        policy.details["mean_chosen_length"] = ((policy.chosen_lengths * shares).sum() / shares.sum()).expand(
            len(shares)
        )
        return policy, reference

    def table(self, beta: float, token_noise: float, own_reward: OwnReward | None = None) -> Table:
        """The columns of a policy's score table. Without its `own_reward`, rewards are DPO's implicit ones."""
        columns: dict[str, Tensor] = {}
        noise = []
        for side in ("chosen", "rejected"):
            logps, lengths = (getattr(self.policy, f"{side}_{name}").double() for name in ("logps", "lengths"))
            columns[f"{side}_logps"], rounding = logps, token_noise * lengths.sqrt()
            if own_reward is None:
                columns[f"ref_{side}_logps"] = getattr(self.reference, f"{side}_logps").double()
                columns[f"{side}_reward"] = beta * (logps - columns[f"ref_{side}_logps"])
                noise.append(beta * rounding)
            else:
                columns[f"{side}_reward"] = own_reward(logps, lengths, beta)
                noise.append(columns[f"{side}_reward"] - own_reward(logps - rounding, lengths, beta))
        in_order = sorted(columns, key=lambda name: ("reward" in name, name.startswith("ref_")))
        return self._completed({name: columns[name].numpy() for name in in_order}, torch.hypot(*noise).numpy())

    def reward_table(self, token_noise: float) -> Table:
        """The columns of a reward model's score table. A reward rounds as one token's logit does."""
        rewards = {"chosen_reward": self.policy.chosen_logps, "rejected_reward": self.policy.rejected_logps}
        tolerance = np.full(len(self.place["row"]), token_noise)
        return self._completed({name: values.double().numpy() for name, values in rewards.items()}, tolerance)

    def _completed(self, scores: Table, tie_tolerance: np.ndarray) -> Table:
        policy, table = self.policy, {"row": self.place["row"]} | scores
        table["margin"] = table["chosen_reward"] - table["rejected_reward"]
        if not np.isfinite(table["margin"]).all():
            rows = np.unique(table["row"][~np.isfinite(table["margin"])])[:20].tolist()
            raise FloatingPointError(
                f"The scores of rows {rows} are not finite. Check the weights, and use bf16 or fp32."
            )
        table["probability"] = sigmoid(table["margin"])
        table["chosen_tokens"] = policy.chosen_lengths.numpy()
        table["rejected_tokens"] = policy.rejected_lengths.numpy()
        table["tie_tolerance"] = tie_tolerance
        return table | {name: self.place[name] for name in ("chosen_index", "rejected_index", "prompt_id")}


@dataclass
class Records:
    parts: list[tuple[PairLogps, PairLogps, np.ndarray]] = field(default_factory=list)

    def add(self, pack: Pack, policy: PairLogps, reference: PairLogps) -> None:
        place = [(g.row, *pair, g.prompt_id, not g.filler) for g in pack.groups for pair in g.pairs]
        self.parts.append((policy.map(torch.Tensor.detach), reference, np.array(place, np.int64)))

    def drain(self, ranks: Ranks) -> Scored | None:
        """Everything since the last call. All ranks must call this together."""

        def join(parts: list[tuple[PairLogps, PairLogps, np.ndarray]]) -> tuple[PairLogps, PairLogps, np.ndarray]:
            policies, references, places = zip(*parts, strict=True)
            policy, reference = (PairLogps.combine(x, lambda all: torch.cat(all).cpu()) for x in (policies, references))
            return policy, reference, np.concatenate(places)

        parts, self.parts = self.parts, []
        everyone = [own for own in ranks.gather(join(parts) if parts else None) if own is not None]
        if not everyone:
            return None
        policy, reference, place = join(everyone)
        counted = np.flatnonzero(place[:, -1])
        order = counted[np.argsort(place[counted, 0], kind="stable")]
        policy, reference = (x.map(lambda values: values[order]) for x in (policy, reference))
        return Scored(policy, reference, dict(zip(PLACE, place[order].T, strict=True)))


def _policy_metrics(scored: Scored, table: Table) -> dict[str, float]:
    chosen, rejected = table["chosen_tokens"].sum(), table["rejected_tokens"].sum()

    def per_token(name: str, tokens: int) -> float:
        return scored.policy.details[name].double().sum().item() / max(tokens, 1)

    return {
        "entropy": per_token("entropy", chosen + rejected),
        "logits/chosen": per_token("chosen_logits", chosen),
        "logits/rejected": per_token("rejected_logits", rejected),
        "mean_token_accuracy": per_token("chosen_correct", chosen),
        "rewards/accuracies": (table["margin"] > 0).mean(),
        "rewards/margins": table["margin"].mean(),
        "logps/chosen": table["chosen_logps"].mean(),
        "logps/rejected": table["rejected_logps"].mean(),
    }


def _reward_model_metrics(table: Table) -> dict[str, float]:
    rewards = np.concatenate([table["chosen_reward"], table["rejected_reward"]])
    return {
        "min_reward": rewards.min(),
        "mean_reward": rewards.mean(),
        "max_reward": rewards.max(),
        "accuracy": (table["margin"] > 0).mean(),
        "margin": table["margin"].mean(),
    }


def logged_metrics(scored: Scored, table: Table) -> dict[str, float]:
    """TRL's keys and the `bt/` keys."""
    metrics = _policy_metrics(scored, table) if "chosen_logps" in table else _reward_model_metrics(table)
    metrics |= {f"rewards/{side}": table[f"{side}_reward"].mean() for side in ("chosen", "rejected")}
    metrics |= {f"bt/{name}": value for name, value in table_metrics(table).items()}
    return {name: float(value) for name, value in metrics.items()}
