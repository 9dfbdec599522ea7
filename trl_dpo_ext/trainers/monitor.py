"""What a trainer has seen since its last log, and the metrics and warnings that come from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from transformers import TrainerState, TrainingArguments

from ..losses import router_balance
from ..metrics.advice import Advisor
from ..metrics.records import Records, Scored, Table, logged_metrics


@dataclass
class Monitor:
    routed: bool = False  # The loss has a term that balances the load of experts.
    records: Records = field(default_factory=Records)
    tokens: int = 0  # Over the whole run.
    advisor: Advisor = field(default_factory=Advisor)

    def add_step(self, records: Records, tokens: int) -> int:
        """Returns the tokens of the run so far."""
        self.records.parts += records.parts
        self.tokens += tokens
        return self.tokens

    @contextmanager
    def apart(self) -> Iterator[Records]:
        """The pairs of an evaluation get records of their own."""
        training, self.records = self.records, Records()
        try:
            yield self.records
        finally:
            self.records = training

    def metrics(
        self, scored: Scored, table: Table, args: TrainingArguments, state: TrainerState, training: bool = False
    ) -> dict[str, float]:
        due = max(20, min(state.max_steps / 2, args.get_warmup_steps(state.max_steps) + 200))
        self.advisor.review(table, training, had_time=state.global_step >= due)
        metrics = logged_metrics(scored, table)
        if self.routed:
            metrics["aux_loss"] = router_balance(scored.policy).item()
        return metrics | {"num_tokens": self.tokens}
