"""Runs the notebooks, of which three download small models, and the examples of the README and the manual."""

import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import peft
import pytest
import tiny
import torch
from nbclient import NotebookClient

import trl_dpo_ext
from trl_dpo_ext.cli import main

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKS = {
    "1_from_bradley_terry_to_dpo": "assert len(fall) == 2 and min(fall.values()) >= 0.95, fall",
    "2_tune_a_chat_model": "assert len(table) == 10 and log['eval_bt/accuracy'][0] == 0.5",
    "3_reward_against_kl": "assert 0 < curves[0.1][-1][1] < 1 and best_of[1][1] < best_of[4][1]",
    "4_the_whole_loop": "assert len(curve) == 3 and abs(curve[0][0]) < 1e-3 < abs(curve[2][0]), curve",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_notebook(name, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    shutil.copytree(ROOT / "scripts/data", "scripts/data")
    Path("notebooks").mkdir()
    monkeypatch.setenv("NOTEBOOK_SIZE", "small")
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[name]))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(tmp_path / "notebooks")}}).execute()


@pytest.fixture
def run_page():
    """Runs a page's Python and commands, with a tiny model in a folder that has the real one's name."""
    tiny.model().save_pretrained(MODEL)
    tiny.tokenizer().save_pretrained(MODEL)
    shutil.copytree(ROOT / "scripts/data", "scripts/data")

    def run(page, **given):
        text = (ROOT / page).read_text(encoding="utf-8")
        names = {name: getattr(trl_dpo_ext, name) for name in trl_dpo_ext.__all__} if given else {}
        names |= given
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, names)
        for command in re.findall(r"^(?:\$ )?trl-dpo-ext (.*)", text.replace("\\\n", ""), re.MULTILINE):
            main(shlex.split(command))
        return names

    return run


def test_the_readme(run_page):
    assert len(run_page("README.md")["table"]) == 28
    assert len(pd.read_csv("outputs/scores.csv")) == 28 and Path("outputs/scores.html").exists()


@pytest.mark.slow
def test_the_page_on_the_loop(run_page):
    assert len(run_page("docs/loop.md")["rows"]) == 8
    assert len(trl_dpo_ext.load_preferences("outputs/ranked.jsonl")) == 28
    assert Path("outputs/next/model.safetensors").exists()


@pytest.mark.slow
def test_the_page_on_data(run_page):
    rows = {"question": ["Why?"], "best": ["Because."], "worst": ["No."]}
    pd.DataFrame(rows).to_csv("pairs.csv", index=False)
    pd.DataFrame(rows).set_axis(["prompt", "chosen", "rejected"], axis=1).to_csv("questions.csv", index=False)
    judged = {"question": ["Why?"], "answer_a": ["No."], "answer_b": ["Because."], "winner": ["B"]}
    pd.DataFrame(judged).to_excel("judged.xlsx", index=False)
    shutil.copy("scripts/data/train.jsonl", "pairs.jsonl")
    shutil.copy("scripts/data/test.jsonl", "test.jsonl")
    assert run_page("docs/data.md", torch=torch)["data"][0]["chosen"] == "Because."


@pytest.mark.slow
def test_the_pages_on_references_metrics_and_losses(run_page):
    peft.get_peft_model(tiny.model().from_pretrained(MODEL), peft.LoraConfig()).save_pretrained("my-sft-adapter")
    tiny.tokenizer().save_pretrained("my-sft-adapter")
    data, args = (
        trl_dpo_ext.load_preferences("scripts/data/test.jsonl"),
        trl_dpo_ext.DPOConfig("outputs/run", max_steps=1),
    )
    trainer = trl_dpo_ext.DPOTrainer(MODEL, args=args, train_dataset=data)
    trainer.train()
    trainer.save_model()
    assert len(run_page("docs/reference.md", data=data, held_out=data, original_model=MODEL, args=args)["table"]) == 28
    run_page("docs/metrics.md", trainer=trainer, dataset=data, prompts=data["prompt"][:2])
    assert "personal" in Path("report.html").read_text(encoding="utf-8")
    own = run_page("docs/losses.md", torch=torch)["MarginTrainer"](MODEL, args=args, train_dataset=data)
    assert own.evaluate(data)["eval_loss"] > 0.9  # Near -log(sigmoid(-0.5)), which is 0.97.


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}, (page, file, anchor)
