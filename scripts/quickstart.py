"""Teach a small chat model to give the answer first, and show what changed on held-out questions."""

from pathlib import Path

from trl_dpo_ext import DPOConfig, DPOTrainer, load_preferences, write_report

DATA, OUTPUT = Path(__file__).parent / "data", Path("outputs/quickstart")


def look(trainer: DPOTrainer, prompts: list) -> tuple[dict[str, float], list[str]]:
    metrics, tokenizer = trainer.evaluate(), trainer.processing_class
    answers = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        output = trainer.model.generate(**inputs.to(trainer.model.device), max_new_tokens=24, do_sample=False)
        answers.append(tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True))
    return metrics, answers


def main() -> None:
    held_out = load_preferences(DATA / "test.jsonl")
    args = DPOConfig(
        str(OUTPUT),
        loss_type=["sigmoid", "sft"],
        learning_rate=2e-5,
        num_train_epochs=2,
        logging_steps=3,
        save_strategy="no",
        report_to="none",
    )
    trainer = DPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        args=args,
        train_dataset=load_preferences(DATA / "train.jsonl"),
        eval_dataset=held_out,
    )
    prompts = held_out["prompt"][:4]
    before, old_answers = look(trainer, prompts)
    trainer.train()
    after, new_answers = look(trainer, prompts)
    trainer.save_model()
    report = write_report(trainer.score(held_out), OUTPUT / "report.html", trainer.state.log_history, by="topic")

    for prompt, old, new in zip(prompts, old_answers, new_answers, strict=True):
        print(f"\n{prompt[-1]['content']}\n  before: {old!r}\n  after:  {new!r}")
    print(
        f"\nHeld-out reward accuracy: {before['eval_bt/accuracy']:.2f} before, {after['eval_bt/accuracy']:.2f} after "
        f"(95% interval {after['eval_bt/accuracy_low']:.2f} to {after['eval_bt/accuracy_high']:.2f})"
    )
    print(f"Saved the model to {OUTPUT} and the report to {report.path}")


if __name__ == "__main__":
    main()
