"""The smaller measurements behind docs/performance.md.

python scripts/benchmarks/measure.py planner pairs.jsonl
"""

import argparse
import itertools
import json
import os
import random
import resource
import sys
import tempfile
import tracemalloc
import types
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import trl
from harness import process_seconds, timed
from synthetic import as_pairs
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_dpo_ext import DPOConfig, DPOTrainer, bradley_terry_metrics, load_preferences, write_report
from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.data.prepare import Limits, prepare
from trl_dpo_ext.engine.memory import CPU_TARGET
from trl_dpo_ext.engine.packing import Budget, rectangle, regroup, spread
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.metrics.records import Records
from trl_dpo_ext.metrics.table import SCORE_COLUMNS
from trl_dpo_ext.reference.models import SeparateModel
from trl_dpo_ext.reference.scores import Reference
from trl_dpo_ext.reference.store import ScoreStore
from trl_dpo_ext.types import Group, Pack, distinct_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = torch.device("cpu")


def groups_of(data: str) -> list[Group]:
    rows, _ = prepare(load_preferences(data), AutoTokenizer.from_pretrained(MODEL), Limits(1024), "train")
    return [group_from_row(row, 1024) for row in rows]


def tokens_of(groups: list[Group]) -> int:
    return distinct_tokens([tokens for group in groups for tokens in group.sequences])


def planner(data: str) -> None:
    """Tokens in the packs of a step against its distinct tokens, and the busiest rank's tokens against the mean."""
    groups, budget = groups_of(data), Budget(CPU_TARGET, 2 * CPU_TARGET)
    for ranks in (1, 8, 64):
        ours, theirs = [], []
        for seed in range(50 if ranks < 64 else 10):
            step = random.Random(seed).sample(groups, 8 * ranks)
            work = [sum(map(tokens_of, packs)) for packs in regroup(spread(step, ranks), budget)]
            padded = [rectangle(step[8 * rank : 8 * rank + 8]) for rank in range(ranks)]
            for found, loads in ((ours, work), (theirs, padded)):
                found.append(max(loads) / (np.mean(loads) if ranks > 1 else tokens_of(step)))
        print(f"{ranks} ranks: mean {np.mean(ours):.3f}, worst {max(ours):.3f}; TRL mean {np.mean(theirs):.3f}")


def preparation(data: str, *counts: str) -> None:
    """Rows a second, on the file's rows repeated. TRL runs on the first count only."""
    tokenizer, source, args = AutoTokenizer.from_pretrained(MODEL), load_preferences(data), DPOConfig("outputs")
    for count in map(int, counts):
        rows = datasets.Dataset.from_list(list(itertools.islice(itertools.cycle(source), count)))
        print(f"{count:,} rows: {count / timed(prepare, rows, tokenizer, Limits(1024), 'train')[0]:,.0f} a second")
        if count == int(counts[0]):
            stand_in = types.SimpleNamespace(_tokenizer=tokenizer)
            print(
                f"  TRL: {count / timed(trl.DPOTrainer._prepare_dataset, stand_in, rows, tokenizer, args, '')[0]:,.0f}"
            )


def loading(data: str, count: str) -> None:
    """Time and peak memory of `trl-dpo-ext check`, from cold caches, on the file's rows repeated as JSON Lines."""
    lines = [json.dumps(row) + "\n" for row in load_preferences(data)]
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "rows.jsonl").open("w") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), int(count)))
        command = [sys.executable, "-m", "trl_dpo_ext", "check", "--model", MODEL, "--data", file.name]
        environment = os.environ | {"HF_DATASETS_CACHE": folder}
        seconds = process_seconds(command, env=environment)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        print(f"{Path(file.name).stat().st_size / 1e9:.2f} GB of rows: {seconds:.0f} s, peak {peak / 1e9:.2f} GB")


def ranked(data: str) -> None:
    """Pairs a second in one step of 8 ranked rows, and in one of 8 of the file's pairs written out and shuffled."""
    rows = load_preferences(data)
    for name, everything in (("ranked", rows), ("pairs", as_pairs(rows))):
        args = DPOConfig("outputs", ref_store="off", max_steps=1, save_strategy="no", disable_tqdm=True)
        trainer = DPOTrainer(MODEL, args=args, train_dataset=everything)
        steps = [batch["pack"].groups for batch in trainer.get_train_dataloader()]
        seconds, count = timed(trainer.train)[0], sum(len(group.pairs) for group in steps[0])
        print(f"{name}: {count / seconds:.3f} pairs a second; an epoch has {sum(map(tokens_of, steps)):,} tokens")


def store() -> None:
    """Time and memory of the reference store as it grows."""
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            digests, writer = [i.to_bytes(16) for i in range(count)], ScoreStore(Path(folder), "key")
            writing = timed(writer.put, ((digest, np.ones((1, 2))) for digest in digests))[0]
            tracemalloc.start()
            opening, reader = timed(ScoreStore, Path(folder), "key")
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            reader.prove([(digests[0], np.ones((1, 2)), np.zeros(1))])
            reading, found = timed(list, (reader.get(digest, 1) for digest in digests))
            assert all(logps is not None for logps in found)
            print(
                f"{count:,} pairs: {1e6 * writing / count:.1f} us to write one, {opening:.2f} s to open, "
                f"{1e6 * reading / count:.1f} us to look one up, {held / 1e6:.0f} MB held"
            )


def report() -> None:
    """Metrics and report for a million pairs."""
    rng, count = np.random.default_rng(0), 1_000_000
    table = {name: rng.normal(size=count) for name in SCORE_COLUMNS} | {"topic": rng.integers(5, size=count)}
    table |= {
        "row": np.arange(count),
        "prompt_id": rng.integers(count // 3, size=count),
        "tie_tolerance": np.zeros(count),
    }
    table["margin"] = table["chosen_reward"] - table["rejected_reward"]
    seconds = timed(bradley_terry_metrics, table["chosen_reward"], table["rejected_reward"], table["prompt_id"])[0]
    writing, page = timed(write_report, datasets.Dataset.from_dict(table), None, None, "topic")
    print(f"metrics {seconds:.2f} s; report {writing:.1f} s and {len(page.html.encode()) / 1e6:.2f} MB")


def overheads(data: str) -> None:
    """The shares of a cold run of two steps that go to metrics and to the store, by timing their functions."""
    spent = {"metrics": 0.0, "store": 0.0}

    def clock(owner: Any, name: str, account: str) -> None:
        function = getattr(owner, name)

        def clocked(*arguments: Any, **options: Any) -> Any:
            seconds, result = timed(lambda: function(*arguments, **options))
            spent[account] += seconds
            return result

        setattr(owner, name, clocked)

    for owner, name in ((Records, "add"), (DPOTrainer, "log")):
        clock(owner, name, "metrics")
    for owner, name in (
        (SeparateModel, "__init__"),
        (Reference, "__init__"),
        (Reference, "look_up"),
        (ScoreStore, "put"),
    ):
        clock(owner, name, "store")
    with tempfile.TemporaryDirectory() as folder:
        args = DPOConfig(folder, ref_store=folder, max_steps=2, logging_steps=1, save_strategy="no", disable_tqdm=True)
        seconds = timed(DPOTrainer(MODEL, args=args, train_dataset=load_preferences(data).take(16)).train)[0]
    print(f"Of {seconds:.1f} s: " + ", ".join(f"{name} {part / seconds:.2%}" for name, part in spent.items()))


@torch.no_grad()
def noise(data: str) -> None:
    """How far a margin moves, over the root of its tokens, when the same model scores the pair in another layout."""
    groups, model = groups_of(data)[:8], AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for dtype in (None, torch.float16, torch.bfloat16):
        together = Scorer(Precision(CPU, dtype), True)(model, Pack(groups))
        alone = [Scorer(Precision(CPU, dtype), False)(model, Pack([group])) for group in groups]
        gaps = (
            together.chosen_logps
            - together.rejected_logps
            - torch.cat([a.chosen_logps - a.rejected_logps for a in alone])
        )
        scaled = gaps / (together.chosen_lengths + together.rejected_lengths).sqrt()
        print(
            f"{dtype or 'fp32'}: root mean square {scaled.square().mean().sqrt():.1e}, largest {scaled.abs().max():.1e}"
        )


if __name__ == "__main__":
    measurements = {
        each.__name__: each for each in (planner, preparation, loading, ranked, store, report, overheads, noise)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument(
        "arguments", nargs="*", help="a data file, and for `preparation` and `loading` the numbers of rows"
    )
    options = parser.parse_args()
    datasets.disable_progress_bars()
    measurements[options.measurement](*options.arguments)
