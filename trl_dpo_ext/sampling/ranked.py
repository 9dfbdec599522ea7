"""`sample_ranked`: new ranked rows from a model's own answers."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm

from ..data.image_rows import image_columns
from ..data.load import as_prompt_row, load_preferences, read_prompts
from ..data.rows import MAX_ANSWERS, prompt_of
from ..data.templates import user_turn_end
from ..data.tokenize import CUT_OFF
from ..data.turns import DataError, Preference, Row, Text
from ..engine.allocator import reusing_memory
from ..models.limits import position_limit
from ..models.rewards import is_reward_model
from ..notices import notify
from ..reference.fingerprint import digest, tensor_digests
from ..reference.runs import run_of
from ..scoring import model_and_processor
from ..types import Model, Options, Processor
from .answers import Sampler, seeded
from .judges import GivenJudge, Judge, RewardModelJudge, judge_of, judged, with_answers
from .progress import PROMPT_ROW, Progress


def _check_settings(n: int, max_new_tokens: int, temperature: float, batch_size: int, output: Path | None) -> None:
    rules = {
        f"`n` is {n}, but must be from 2 to {MAX_ANSWERS}.": 2 <= n <= MAX_ANSWERS,
        f"`max_new_tokens` is {max_new_tokens}, but must be at least 1.": max_new_tokens >= 1,
        f"`temperature` is {temperature}, but must be above 0, or all answers are the same.": 0 < temperature < np.inf,
        f"`batch_size` is {batch_size}, but must be at least 1.": batch_size >= 1,
        f"The output is {output}, but must end in .jsonl.": output is None or output.suffix == ".jsonl",
    }
    for message in (message for message, holds in rules.items() if not holds):
        raise ValueError(message)
    if output is not None and output.exists():
        raise FileExistsError(f"{output} exists. Choose another name, or read it with `load_preferences`.")


def _read(prompts: Iterable[Text | Row] | str | Path, chat: bool) -> list[Preference]:
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # Going through these gives their keys.
        raise DataError(
            f"`prompts` is a {type(prompts).__name__}, which is no list of prompts or rows. Give one of its columns "
            "or splits, or a `Dataset` made of it."
        )
    given = read_prompts(prompts) if isinstance(prompts, str | Path) else prompts
    rows = [as_prompt_row(row) for row in given]
    for number, row in enumerate(rows):
        for column in (name for name in image_columns(row) if row[name]):
            raise DataError(f"Row {number} has `{column}`, and sampling reads only text. Remove the row or the column.")
    return [prompt_of(row, number, chat) for number, row in enumerate(rows)]


def _check_prompts(sampler: Sampler, prompts: Sequence[Preference], tokens: Sequence[np.ndarray]) -> None:
    if not prompts:
        raise DataError("There are no prompts. Check the file, its split and any filter.")
    for number in (i for i, each in enumerate(prompts) if type(each.prompt) is not type(prompts[0].prompt)):
        raise DataError(f"Rows 0 and {number} differ: only one is a chat. Use `chat=True` (--chat).")
    positions, longest = position_limit(sampler.model), int(np.argmax(list(map(len, tokens))))
    if positions and len(tokens[longest]) + sampler.max_new_tokens > positions:
        raise DataError(
            f"Row {longest}: its {len(tokens[longest]):,} tokens and `max_new_tokens` do not fit the model's "
            f"{positions:,} positions. Lower `max_new_tokens`, or shorten the prompt."
        )
    first = prompts[0].prompt
    if isinstance(first, str) and (marker := user_turn_end(sampler.processor)) and marker not in first:
        notify("the prompts are plain text, which this chat model will continue. To ask it, use chat=True (--chat).")


def _key(sampler: Sampler, judge: Judge, tokens: Sequence[np.ndarray], settings: list[float]) -> str:
    """A function is no part of it, so that one that failed can be mended."""
    models = [sampler.model, *([judge.model] if isinstance(judge, RewardModelJudge) else [])]
    weights = [sorted(tensor_digests(model.state_dict(keep_vars=True).items()).values()) for model in models]
    return digest([weights, [each.tolist() for each in tokens], settings])


def _sample_rows(
    sampler: Sampler,
    judge: Judge,
    prompts: Sequence[Preference],
    tokens: Sequence[np.ndarray],
    numbers: list[int],
    n: int,
    batch_size: int,
) -> list[Options]:
    lines = np.repeat(numbers, n)
    batches = (lines[start : start + batch_size] for start in range(0, len(lines), batch_size))
    answers = [a for batch in batches for a in sampler.answers([prompts[i] for i in batch], [tokens[i] for i in batch])]
    of_prompts = [answers[start : start + n] for start in range(0, len(answers), n)]
    rows = [with_answers(prompts[i], [a.text for a in own]) for i, own in zip(numbers, of_prompts, strict=True)]
    return [
        row.as_row() | {CUT_OFF: [not answer.ended for answer in own], PROMPT_ROW: number}
        for row, own, number in zip(judged(judge, rows, numbers), of_prompts, numbers, strict=True)
    ]


def _summary(rows: Sequence[Options]) -> str:
    scores, cut = np.array([row["scores"] for row in rows]), np.array([row[CUT_OFF] for row in rows])
    tied = (np.ptp(scores, axis=1) == 0).sum()
    return (
        f"{scores.size:,} answers to {len(rows):,} prompts, with a mean score of {scores.mean():.3g}. {cut.sum():,} "
        f"were cut off at `max_new_tokens`. {tied:,} rows are all ties, and will not train."
    )


def sample_ranked(
    model: str | Path | Model,
    prompts: Iterable[Text | Row] | str | Path,
    judge: GivenJudge,
    n: int = 4,
    *,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    batch_size: int = 32,
    seed: int = 0,
    chat: bool = False,
    processing_class: Processor | None = None,
    output: str | Path | None = None,
) -> Dataset:
    """Draw `n` answers to each prompt and judge them, in one process. The rows train as they are.

    Args:
        model: A model or an adapter, as an instance, a folder or a Hub id.
        prompts: Strings, chats, rows that have a prompt, or the path of a file of such rows.
        judge: A reward model, in the same forms as `model`; or a function `judge(prompts, answers)` that returns one
            number for each answer. Higher is better.
        n: Answers to each prompt.
        max_new_tokens: Where an answer is cut off.
        temperature: At 1, answers follow the model's own distribution.
        batch_size: How many answers are generated at once.
        seed: The same seed and settings give the same answers.
        chat: Make plain strings a user's turn, so that the model's chat template is applied.
        processing_class: The tokenizer. By default, the model's own.
        output: A new .jsonl file for the rows. If the job stops, the same call goes on from the finished ones.

    Returns:
        One row for each prompt, in order, with `prompt`, `completions`, `scores`, `cut_off` and `prompt_row`.
    """
    _check_settings(n, max_new_tokens, temperature, batch_size, None if output is None else Path(output))
    asked = _read(prompts, chat)
    sampler = Sampler(*model_and_processor(model, processing_class, run_of(model)), max_new_tokens, temperature)
    if is_reward_model(sampler.model):
        raise ValueError("`model` is a reward model, which cannot write. Give it as the judge.")
    tokens = [sampler.tokens_of(prompt, number) for number, prompt in enumerate(asked)]
    _check_prompts(sampler, asked, tokens)
    scoring = judge_of(judge)
    path = Path(output or Path(tempfile.mkdtemp(prefix="sampled-"), "rows.jsonl"))
    progress = Progress(path, _key(sampler, scoring, tokens, [n, max_new_tokens, temperature, seed]))

    # Prompts of like length need little padding. The longest go first, so that a lack of memory shows at once.
    left = sorted(set(range(len(asked))) - set(progress.rows), key=lambda number: (-len(tokens[number]), number))
    step, device = max(batch_size // n, 1), sampler.model.device
    try:
        with (
            tqdm(total=len(asked), initial=len(progress.rows), desc="Sampling", unit="prompt") as bar,
            reusing_memory(device),
        ):
            for numbers in (left[start : start + step] for start in range(0, len(left), step)):
                # Each batch has a seed of its own, so a job that goes on draws what it would have drawn.
                with seeded(device, int(np.random.default_rng([seed, numbers[0]]).integers(2**63))):
                    progress.add(_sample_rows(sampler, scoring, asked, tokens, numbers, n, batch_size))
                bar.update(len(numbers))
    except BaseException:
        if progress.rows:
            notify(
                f"{len(progress.rows):,} finished rows are kept. To go on, run the same again with the output {path}"
            )
        else:
            progress.file.unlink()
        raise
    progress.finish()
    notify(_summary(list(progress.rows.values())))
    dataset = load_preferences(path)
    if output is None:
        shutil.rmtree(path.parent)
    return dataset
