"""Teach a small chat model to stop inventing facts about its user, and show what changed on held-out questions."""

import argparse
from pathlib import Path

from datasets import Dataset

from trl_dpo_ext import DPOConfig, DPOTrainer, load_preferences, write_report

DATA, OUTPUT = Path(__file__).parent / "data", Path("outputs/quickstart")
ADMISSION = "haven't told me"


def answers_of(trainer: DPOTrainer, prompts: list) -> list[str]:
    """The likeliest answer to each prompt."""
    tokenizer, options = trainer.processing_class, {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}}
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_tensors="pt", **options)
    output = trainer.model.eval().generate(**inputs.to(trainer.model.device), max_new_tokens=32, do_sample=False)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)


def admits(row: dict, answer: str) -> bool:
    return ADMISSION in answer


def is_right(row: dict, answer: str) -> bool:
    return any(key in answer for key in row["keys"])


def show(held_out: Dataset, before: list[str], after: list[str]) -> None:
    rows = [row | {"before": old, "after": new} for row, old, new in zip(held_out, before, after, strict=True)]
    personal, ordinary = ([row for row in rows if row["topic"] == topic] for topic in ("personal", "ordinary"))
    for title, some in (("Questions that it cannot answer", personal), ("Ordinary questions", ordinary)):
        print(f"\n{title}")
        for row in some[:3]:
            print(f"  {row['prompt'][-1]['content']}\n    before: {row['before']!r}\n    after:  {row['after']!r}")
    counts = {
        "Personal: says that it wasn't told": (personal, admits),
        "Ordinary: has the right answer in it": (ordinary, is_right),
        "Ordinary: refused": (ordinary, admits),
    }
    print(f"\n{'All held-out questions':40}{'before':>10}{'after':>10}")
    for name, (some, holds) in counts.items():
        cells = (f"{sum(holds(row, row[when]) for row in some)} of {len(some)}" for when in ("before", "after"))
        print(f"{name:40}" + "".join(f"{cell:>10}" for cell in cells))
    worse = [row for row in ordinary if is_right(row, row["before"]) and not is_right(row, row["after"])]
    print(f"\nRight before and wrong after: {len(worse)}")
    for row in worse:
        print(f"  {row['prompt'][-1]['content']}\n    after:  {row['after']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=42)
    args = DPOConfig(
        str(OUTPUT),
        loss_type=["sigmoid", "sft"],
        learning_rate=3e-5,
        num_train_epochs=3,
        logging_steps=5,
        save_strategy="no",
        seed=parser.parse_args().seed,
    )
    held_out = load_preferences(DATA / "test.jsonl")
    trainer = DPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct", args=args, train_dataset=load_preferences(DATA / "train.jsonl")
    )
    before = answers_of(trainer, held_out["prompt"][:])
    trainer.train()
    trainer.save_model()
    report = write_report(trainer.score(held_out), OUTPUT / "report.html", trainer.state.log_history, by="topic")
    after = answers_of(trainer, held_out["prompt"][:])
    show(held_out, before, after)
    print(f"\nThe data is model-written. Saved the model to {OUTPUT} and the report to {report.path}")


if __name__ == "__main__":
    main()
