"""Per-pair records, kept on the device until they are needed, and the metrics that come from them."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ..engine.pairs import PairLogps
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

    def table(self, beta: float, token_noise: float) -> Table:
        """The columns of the score table."""
        policy, reference = self.policy, self.reference
        columns = {
            "chosen_logps": policy.chosen_logps,
            "rejected_logps": policy.rejected_logps,
            "ref_chosen_logps": reference.chosen_logps,
            "ref_rejected_logps": reference.rejected_logps,
        }
        table = {"row": self.place["row"]} | {name: values.double().numpy() for name, values in columns.items()}
        table["chosen_reward"] = beta * (table["chosen_logps"] - table["ref_chosen_logps"])
        table["rejected_reward"] = beta * (table["rejected_logps"] - table["ref_rejected_logps"])
        table["margin"] = table["chosen_reward"] - table["rejected_reward"]
        if not np.isfinite(table["margin"]).all():
            rows = np.unique(table["row"][~np.isfinite(table["margin"])])[:20].tolist()
            raise FloatingPointError(
                f"The scores of rows {rows} are not finite. Check the weights, and use bf16 or fp32."
            )
        table["probability"] = sigmoid(table["margin"])
        table["chosen_tokens"] = policy.chosen_lengths.numpy()
        table["rejected_tokens"] = policy.rejected_lengths.numpy()
        table["tie_tolerance"] = beta * token_noise * np.sqrt(table["chosen_tokens"] + table["rejected_tokens"])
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


def logged_metrics(scored: Scored, table: Table) -> dict[str, float]:
    """TRL's keys and the `bt/` keys."""
    chosen, rejected = table["chosen_tokens"].sum(), table["rejected_tokens"].sum()

    def per_token(name: str, tokens: int) -> float:
        return scored.policy.details[name].double().sum().item() / max(tokens, 1)

    metrics = {
        "entropy": per_token("entropy", chosen + rejected),
        "logits/chosen": per_token("chosen_logits", chosen),
        "logits/rejected": per_token("rejected_logits", rejected),
        "mean_token_accuracy": per_token("chosen_correct", chosen),
        "rewards/chosen": table["chosen_reward"].mean(),
        "rewards/rejected": table["rejected_reward"].mean(),
        "rewards/accuracies": (table["margin"] > 0).mean(),
        "rewards/margins": table["margin"].mean(),
        "logps/chosen": table["chosen_logps"].mean(),
        "logps/rejected": table["rejected_logps"].mean(),
    }
    metrics |= {f"bt/{name}": value for name, value in table_metrics(table).items()}
    return {name: float(value) for name, value in metrics.items()}
