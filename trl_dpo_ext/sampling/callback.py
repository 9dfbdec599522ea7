"""Samples answers during evaluation: a model can start repeating itself while its loss looks healthy."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import trl
from datasets import Dataset
from transformers import TrainerCallback, TrainerState

from ..compat.patch import attributes
from ..data.turns import Preference, Text
from ..metrics.table import SAMPLES_FILE
from ..types import Options
from .answers import Answer, Sampler, seeded
from .judges import GivenJudge, judge_of, judged, with_answers


class SampleAnswersCallback(TrainerCallback):
    """At each evaluation, samples an answer to each prompt and logs `eval_samples/length`, `ended`, `kl` and `reward`.

    Without evaluations, it samples at the start, at each checkpoint and at the end.

    Args:
        trainer: A `trl_dpo_ext.DPOTrainer`. Add the callback with `trainer.add_callback`.
        prompts: Strings, or chats as lists of messages.
        reward_fn: A judge, as for `sample_ranked`: a reward model, or a function of the prompts and the answers.
        max_new_tokens: Where an answer is cut off.
        batch_size: How many answers are generated at once.
        show: How many answers are printed. All are kept in `history`, a list of dicts, and in the
            output folder's `samples.jsonl`.
    """

    def __init__(
        self,
        trainer: trl.DPOTrainer,
        prompts: Sequence[Text],
        reward_fn: GivenJudge | None = None,
        max_new_tokens: int = 64,
        batch_size: int = 16,
        show: int = 2,
    ) -> None:
        self.trainer, self.prompts, self.reward_fn = trainer, list(prompts), reward_fn
        self.max_new_tokens, self.batch_size, self.show = max_new_tokens, batch_size, show
        self.history: list[Options] = []
        if not self.prompts:
            raise ValueError("`prompts` must hold at least one prompt.")
        self._asked = [Preference(prompt, [], []) for prompt in self.prompts]
        self._sampler = Sampler(trainer.model, trainer.processing_class, max_new_tokens)
        self._tokens = [self._sampler.tokens_of(prompt, row) for row, prompt in enumerate(self._asked)]
        self._judge = None if reward_fn is None else judge_of(reward_fn)
        needed, limit = max(map(len, self._tokens)) + max_new_tokens, trainer.args.max_length
        if limit is not None and needed > limit:
            raise ValueError(
                f"The longest prompt and `max_new_tokens` make {needed} tokens, and answers are scored up to "
                f"`max_length` ({limit}). Raise that, or lower `max_new_tokens`."
            )

    def on_evaluate(
        self, args: trl.DPOConfig, state: TrainerState, control: object, metrics: dict[str, float], **_: object
    ) -> None:
        metrics.update(self._sample(args, state))

    def on_train_begin(self, args: trl.DPOConfig, state: TrainerState, control: object, **_: object) -> None:
        if args.eval_strategy == "no" and not (self.history and self.history[-1]["step"] == state.global_step):
            self._sample(args, state)

    on_save = on_train_end = on_train_begin

    def _write(self, file: Path, step: int, rows: list[Options]) -> None:
        """Answers from this step or a later one are from a run that this one resumes or replaces."""
        lines = file.read_text(encoding="utf-8").split("\n") if file.exists() else []
        kept = [line for line in lines if line and json.loads(line)["step"] < step]
        file.parent.mkdir(parents=True, exist_ok=True)
        new = file.with_suffix(".new")
        new.write_text("".join(f"{line}\n" for line in [*kept, *map(json.dumps, rows)]), encoding="utf-8")
        new.replace(file)

    def _kl(self, answers: list[Answer], args: trl.DPOConfig) -> dict[str, list[float]]:
        """Each answer's log-ratio, whose mean is an estimate of the KL. Nothing, if the run has no reference."""
        ids = [answer.tokens for answer in answers]
        pairs = {"prompt_ids": [p.tolist() for p in self._tokens], "chosen_ids": ids, "rejected_ids": ids}
        with attributes(args, disable_tqdm=True):
            table = self.trainer.score(Dataset.from_dict(pairs))
        if "ref_chosen_logps" not in table.column_names:
            return {}
        return {"kl": np.subtract(table["chosen_logps"][:], table["ref_chosen_logps"][:]).tolist()}

    def _sample(self, args: trl.DPOConfig, state: TrainerState) -> dict[str, float]:
        batches = [slice(start, start + self.batch_size) for start in range(0, len(self._asked), self.batch_size)]
        # One seed on all ranks and at every step: ranks make the same calls, and steps can be compared.
        with seeded(args.device, args.seed):
            answers = [each for at in batches for each in self._sampler.answers(self._asked[at], self._tokens[at])]
        texts = [answer.text for answer in answers]
        values: dict[str, Sequence[float]] = {
            "length": [len(answer.tokens) for answer in answers],
            "ended": [answer.ended for answer in answers],
            **self._kl(answers, args),
        }
        if self._judge is not None:
            answered = [with_answers(prompt, [text]) for prompt, text in zip(self._asked, texts, strict=True)]
            values["reward"] = [row.scores[0] for row in judged(self._judge, answered, range(len(answered)))]
        rows = zip(self.prompts, texts, *values.values(), strict=True)
        self.history += [
            dict(zip(("prompt", "answer", *values), row, strict=True), step=state.global_step) for row in rows
        ]
        logs = {f"eval_samples/{name}": float(np.mean(column)) for name, column in values.items()}
        self.trainer.log(logs)
        if state.is_world_process_zero:
            self._write(Path(args.output_dir, SAMPLES_FILE), state.global_step, self.history[-len(texts) :])
            for prompt, text in zip(self.prompts[: self.show], texts, strict=False):
                question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
                print(f"step {state.global_step}: {question!r} -> {text!r}")
        return logs
