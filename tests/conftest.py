import os
import tempfile

# Before any Hugging Face library is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
_cache = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _cache.name

import emulation  # noqa: E402
import older  # noqa: E402
import pytest  # noqa: E402

collect_ignore = ["models/test_adapters.py"] * older.is_older("peft", "0.22")  # It names every method of that release.


def pytest_runtest_setup(item):
    if reason := older.why_skipped(item.nodeid):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, reference store and accelerate state."""
    from accelerate.state import AcceleratorState
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "hf"))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def gpu(monkeypatch):
    """A GPU's kernels: the real ones if there is a GPU, and else their stand-ins."""
    emulation.emulate(monkeypatch)


@pytest.fixture
def cpu_bf16(monkeypatch):
    """Computes in bf16 even on a CPU that would avoid it."""
    monkeypatch.setattr(emulation.kernels, "cpu_has_bf16", lambda: True)
