"""What the measuring scripts share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
