"""What the measuring scripts share."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def process_seconds(command: Sequence[object], **options: Any) -> float:
    """From a process's start to its exit. `options` go to `subprocess.run`."""
    seconds, done = timed(lambda: subprocess.run(list(map(str, command)), capture_output=True, text=True, **options))
    if done.returncode:
        raise ChildProcessError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    return seconds


def emulate_gpu() -> None:
    """From now on the CPU runs a GPU's code paths, over the stand-ins that the tests use."""
    import pytest

    sys.path.append(str(ROOT / "tests"))
    import emulation

    emulation.emulate(pytest.MonkeyPatch())


@contextmanager
def profiled(file: Path | None) -> Iterator[None]:
    """Writes the operations that took the most time on the device, and on the host."""
    if file is None:
        yield
        return
    import torch

    with torch.profiler.profile() as profile:
        yield
    averages = profile.key_averages()
    orders = ["self_device_time_total"] * torch.cuda.is_available() + ["self_cpu_time_total"]
    file.write_text("\n".join(averages.table(order, row_limit=40, max_name_column_width=70) for order in orders))
