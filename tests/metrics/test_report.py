import re

import pytest
import tiny
from datasets import Dataset

from trl_dpo_ext import write_report

MARKUP = '<script>alert("x")</script> {{ 7*7 }} $\\frac$'


def test_the_page_has_the_numbers_and_keeps_text_as_text(tmp_path):
    rows = [
        row | {"prompt": MARKUP + row["prompt"], "topic": [MARKUP, None][i % 2], "size": i}
        for i, row in enumerate(tiny.rows(30))
    ]
    trainer = tiny.build(max_steps=2)
    trainer.train()
    table = trainer.score(Dataset.from_list(rows))
    report = write_report(
        table, tmp_path / "new" / "report.html", trainer.state.log_history, by=["topic", "size", "margin"]
    )
    page = report.path.read_text(encoding="utf-8")

    metrics = trainer.evaluate(Dataset.from_list(rows))
    assert f"<b>{metrics['eval_bt/accuracy']:.1%}</b>Accuracy" in page
    assert f"{metrics['eval_bt/accuracy_low']:.1%} to {metrics['eval_bt/accuracy_high']:.1%}" in page
    disputed = [row["row"] for row in table.sort("margin") if row["margin"] < 0]
    assert list(map(int, re.findall(r"<h3>Row (\d+)", page))) == disputed != []
    assert page.count("data:image/png") == 4
    assert "<td>(missing)<td>15" in page
    assert "&lt;script&gt;" in page and "{{ 7*7 }}" in page
    assert "<script" not in page + report._repr_html_()
    assert "http:" not in page and "https:" not in page


def test_another_table_is_refused():
    with pytest.raises(ValueError, match="Pass a score table"):
        write_report(tiny.pairs())
