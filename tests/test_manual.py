"""Runs the notebooks and the README's examples. The second and third notebooks download small models."""

import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
import tiny
from nbclient import NotebookClient

from trl_dpo_ext.cli import main

ROOT = Path(__file__).parents[1]
CHECKS = {
    "1_from_bradley_terry_to_dpo": "assert len(fall) == 2 and min(fall.values()) >= 0.95, fall",
    "2_tune_a_chat_model": "assert len(table) == 10 and log['eval_bt/accuracy'][0] == 0.5",
    "3_reward_against_kl": "assert 0 < curves[0.1][-1][1] < 1 and best_of[1][1] < best_of[4][1]",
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


def test_the_readmes_examples():
    """With a tiny model in a folder that has the real one's name."""
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    shutil.copytree(ROOT / "scripts/data", "scripts/data")
    text, names = (ROOT / "README.md").read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    assert len(names["table"]) == 24
    commands = re.findall(r"^trl-dpo-ext (.*)", text.replace("\\\n", ""), re.MULTILINE)
    for command in commands:
        main(shlex.split(command))
    assert len(commands) == 3 and Path("outputs/scores.html").exists()
