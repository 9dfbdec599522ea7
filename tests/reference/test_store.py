import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny

from trl_dpo_ext.reference.store import ScoreStore

WRITER = """
import sys, numpy as np, pathlib
from trl_dpo_ext.reference.store import ScoreStore
store = ScoreStore(pathlib.Path(sys.argv[1]), "key")
sys.stdin.readline()
for i in range(int(sys.argv[2]), int(sys.argv[3])):
    store.put([(str(i).encode(), np.array([[-i, -i - 0.5]]))])
    if i == 200:
        print(flush=True)
"""


def writer(folder, start, stop):
    command = [sys.executable, "-c", WRITER, str(folder), str(start), str(stop)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def fill(folder, count):
    ScoreStore(folder, "key").put((str(i).encode(), np.array([[-i, -i - 0.5]])) for i in range(count))


def found(folder, count):
    """The numbers that have a score. Each score must be the right one."""
    store = ScoreStore(folder, "key")
    assert store.prove((str(i).encode(), np.array([[-i, -i - 0.5]]), np.zeros(1)) for i in range(count))
    scores = {i: logps for i in range(count) if (logps := store.get(str(i).encode(), 1)) is not None}
    assert all(logps.tolist() == [[-i, -i - 0.5]] for i, logps in scores.items())
    return list(scores)


def test_two_writers_at_once(tmp_path):
    writers = [writer(tmp_path, 0, 2000), writer(tmp_path, 1000, 3000)]
    for process in writers:
        process.stdin.close()
    assert [process.wait() for process in writers] == [0, 0]
    assert found(tmp_path, 3000) == list(range(3000))


def test_a_writer_killed_mid_write(tmp_path):
    process = writer(tmp_path, 0, 10**7)
    process.stdin.close()
    process.stdout.readline()
    process.kill()
    assert process.wait() == -signal.SIGKILL
    (file,) = tmp_path.rglob("*.scores")
    file.write_bytes(file.read_bytes()[: 32 * 150 + 19])
    assert found(tmp_path, 300) == list(range(150))
    fill(tmp_path, 300)
    assert found(tmp_path, 300) == list(range(300))


def test_any_flipped_bit_loses_only_its_own_record(tmp_path):
    fill(tmp_path, 257)
    (file,) = tmp_path.rglob("*.scores")
    data = bytearray(file.read_bytes())
    for bit in range(256):
        data[32 * bit + bit // 8] ^= 1 << bit % 8
    file.write_bytes(data + bytes(64))
    (file.parent / "folder.scores").mkdir()
    assert found(tmp_path, 257) == [256]


def test_the_first_format_is_still_read(tmp_path):
    file = tmp_path / "v1" / "key" / "old.scores"
    file.parent.mkdir(parents=True)
    file.write_bytes(bytes.fromhex("df3ce784d856334d65cd25028f98f158000080bf0000c0bfe386ba1fc6c1942a"))
    assert found(tmp_path, 2) == [1]


@pytest.mark.parametrize("fault", ["not a folder", "full"])
def test_a_disk_that_takes_nothing_costs_only_a_notice(tmp_path, monkeypatch, caplog, fault):
    expected = tiny.run(max_steps=2, ref_store="off")
    if fault == "full":
        real = Path.open
        monkeypatch.setattr(
            Path, "open", lambda p, *a, **k: real(Path("/dev/full") if p.suffix == ".scores" else p, *a, **k)
        )
    else:
        (tmp_path / "store").write_text("")
    tiny.assert_same_run(tiny.run(max_steps=2, ref_store=str(tmp_path / "store")), expected, 1e-7)
    assert caplog.text.count("cannot be saved") == 1
