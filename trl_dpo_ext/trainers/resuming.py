"""Which checkpoints are whole, when a job may be killed at any moment."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..notices import notify
from ..parallel.ranks import Ranks
from ..reference.runs import read_run

STATE = "trainer_state.json"  # Trainer writes it last, but only on the first rank.


def _mark(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".unfinished-{checkpoint.name}")


@contextmanager
def marked_unfinished(checkpoint: Path, ranks: Ranks) -> Iterator[None]:
    """The mark stands from before any rank writes until after all have."""
    if ranks.writes_files:
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        _mark(checkpoint).touch()
    ranks.gather(None)
    yield
    ranks.gather(None)
    if ranks.writes_files:
        _mark(checkpoint).unlink(missing_ok=True)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in folder.glob("checkpoint-*"))
    return {int(match[1]): path for match, path in matches if match and path.is_dir()}


def _saved_at(checkpoint: Path) -> float:
    try:
        run = read_run(checkpoint, with_start=False)
    except ValueError:  # The job was killed while it wrote the record.
        return 0.0
    return run.saved_at if run else 0.0


def _is_whole(checkpoint: Path, ranks: Ranks) -> bool:
    """Ranks need not share a disk, so none may see a mark, and one must see the state."""
    marks, states = zip(*ranks.gather((_mark(checkpoint).exists(), (checkpoint / STATE).exists())), strict=True)
    return any(states) and not any(marks)


def checkpoint_to_resume(request: bool | str | Path | None, output_dir: str, ranks: Ranks) -> Path | None:
    """`request` is a checkpoint, a run's output folder, or true for `output_dir`. All ranks must call this together."""
    if request is None or str(request).lower() == "false":
        return None
    folder = Path(output_dir if str(request).lower() == "true" else str(request))
    # A folder may hold higher steps of an earlier or an abandoned run, so the time of saving comes first.
    own = [(_saved_at(path), step) for step, path in checkpoints_in(folder).items()]
    steps = list(dict.fromkeys(step for _, step in sorted(sum(ranks.gather(own), []), reverse=True)))
    for checkpoint in (folder / f"checkpoint-{step}" for step in steps):
        if _is_whole(checkpoint, ranks):
            return checkpoint
        notify(f"{checkpoint} was not saved to its end, and is passed over.")
    if steps or str(request).lower() == "true" or not _is_whole(folder, ranks):
        raise ValueError(
            f"{folder} has no whole checkpoint to resume from. Give a run's output folder, which finds its last whole "
            "checkpoint, or start anew without `resume_from_checkpoint`."
        )
    return folder
