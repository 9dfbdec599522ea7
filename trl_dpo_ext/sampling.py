"""Samples answers during evaluation: a model can start repeating itself while its loss looks healthy."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
import trl
from datasets import Dataset
from transformers import GenerationConfig, GenerationMixin, TrainerCallback, TrainerState

from .compat.patch import attributes, evaluating
from .compat.wrappers import language_model
from .data.tokenize import encode, tokenizer_of
from .data.turns import Text
from .metrics.table import SAMPLES_FILE
from .parallel.shards import is_partitioned
from .types import Model, Options


def sample_tokens(
    model: Model, prompts: Sequence[np.ndarray], pad_token_id: int, ends: list[int], max_new_tokens: int
) -> list[list[int]]:
    """One answer to each prompt, with its end token, from the model's own distribution: no top-k, top-p or penalty."""
    width = max(map(len, prompts))
    ids = torch.tensor([[pad_token_id] * (width - len(p)) + p.tolist() for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=max_new_tokens, pad_token_id=pad_token_id, eos_token_id=ends
    )
    sharded = any(map(is_partitioned, model.parameters())) and torch.distributed.get_world_size() > 1
    with attributes(language_model(model), generation_config=config):  # Or its own settings would fill the gaps.
        output = cast(GenerationMixin, model).generate(
            input_ids=ids, attention_mask=mask, use_cache=True, synced_gpus=sharded or None
        )
    answers = output[:, width:].tolist()
    return [answer[: next((i + 1 for i, token in enumerate(answer) if token in ends), None)] for answer in answers]


class SampleAnswersCallback(TrainerCallback):
    """At each evaluation, samples an answer to each prompt and logs `eval_samples/length`, `ended`, `kl` and `reward`.

    Without evaluations, it samples at the start, at each checkpoint and at the end.

    Args:
        trainer: A `trl_dpo_ext.DPOTrainer`. Add the callback with `trainer.add_callback`.
        prompts: Strings, or chats as lists of messages.
        reward_fn: Takes the prompts and the answers as text, and returns one number for each.
        max_new_tokens: Where an answer is cut off.
        batch_size: How many answers are generated at once.
        show: How many answers are printed. All are kept in `history`, a list of dicts, and in the
            output folder's `samples.jsonl`.
    """

    def __init__(
        self,
        trainer: trl.DPOTrainer,
        prompts: Sequence[Text],
        reward_fn: Callable[[list[Text], list[str]], Sequence[float]] | None = None,
        max_new_tokens: int = 64,
        batch_size: int = 16,
        show: int = 2,
    ) -> None:
        self.trainer, self.prompts, self.reward_fn = trainer, list(prompts), reward_fn
        self.max_new_tokens, self.batch_size, self.show = max_new_tokens, batch_size, show
        self.history: list[Options] = []
        self._tokens = [encode(trainer.processing_class, [prompt], as_prompt=True)[0] for prompt in self.prompts]
        if not self._tokens or not min(map(len, self._tokens)):
            raise ValueError("`prompts` must hold at least one prompt, and no empty one.")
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

    def _sample(self, args: trl.DPOConfig, state: TrainerState) -> dict[str, float]:
        model, tokenizer = self.trainer.model, tokenizer_of(self.trainer.processing_class)
        own_ends = np.ravel(model.generation_config.eos_token_id).tolist()
        ends = [token for token in dict.fromkeys([tokenizer.eos_token_id, *own_ends]) if token is not None]
        # One seed on all ranks and at every step: ranks make the same calls, and steps can be compared.
        with torch.random.fork_rng(devices=[] if args.device.type == "cpu" else [args.device]), evaluating(model):
            torch.default_generator.manual_seed(args.seed)
            if args.device.type != "cpu":
                torch.get_device_module(args.device).manual_seed(args.seed)
            batches = (self._tokens[i : i + self.batch_size] for i in range(0, len(self._tokens), self.batch_size))
            options = tokenizer.pad_token_id, ends, self.max_new_tokens
            answers = [answer for batch in batches for answer in sample_tokens(model, batch, *options)]
        pairs = {"prompt_ids": [p.tolist() for p in self._tokens], "chosen_ids": answers, "rejected_ids": answers}
        with attributes(args, disable_tqdm=True):
            table = self.trainer.score(Dataset.from_dict(pairs))
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        values = {
            "length": list(map(len, answers)),
            "ended": [answer[-1] in ends for answer in answers],
            "kl": np.subtract(table["chosen_logps"][:], table["ref_chosen_logps"][:]).tolist(),
        }
        if self.reward_fn is not None:
            values["reward"] = [float(reward) for reward in self.reward_fn(self.prompts, texts)]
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
