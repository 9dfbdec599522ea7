"""`trl-dpo-ext sample`."""

import argparse
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.load import read_prompts
from .inputs import column_names, importing

if TYPE_CHECKING:
    from ..sampling.judges import GivenJudge


def _judge(name: str) -> "GivenJudge":
    """A reward model's name, or FILE.py:FUNCTION."""
    file, _, function = name.rpartition(":")
    if name.endswith(".py") or (file and not file.endswith(".py") and not Path(name).exists()):
        raise ValueError(f"--judge is {name}. Give a reward model, or a function as FILE.py:FUNCTION.")
    if not file.endswith(".py"):
        return name
    sys.path.insert(0, str(Path(file).resolve().parent))  # As when Python runs it: it may import its neighbours.
    try:
        found = runpy.run_path(file).get(function)
    except Exception as error:  # The user's own code, which may raise anything.
        raise ValueError(f"The judge's file {file} failed to run ({type(error).__name__}: {error}).") from error
    if not callable(found):
        raise ValueError(f"{file} has no function `{function}`. Give --judge as FILE.py:FUNCTION.")
    return found


def run(options: argparse.Namespace) -> None:
    output = Path(options.output)
    if output.exists():
        raise FileExistsError(f"{output} exists. Choose another --output, or delete it.")
    prompts = list(read_prompts(options.dataset_name, column_names(options), options.split, options.dataset_config))
    with importing():
        from ..sampling.ranked import sample_ranked

    settings = {
        name: getattr(options, name) for name in ("max_new_tokens", "temperature", "batch_size", "seed", "chat")
    }
    rows = sample_ranked(
        options.model_name_or_path, prompts, _judge(options.judge), options.n, output=output, **settings
    )
    print(f"Wrote {len(rows):,} ranked rows to {output}")
