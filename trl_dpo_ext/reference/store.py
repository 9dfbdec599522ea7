"""Reference scores on disk.

Each run appends fixed-size records to a file of its own, so there are no locks, which network disks get wrong. Each
record carries a checksum, so a torn or damaged one is a miss. A record is a hash and two numbers: no text, no pickle.

No key can cover the code that a model runs. So a file counts only once a fresh score has agreed with one of its own.
"""

import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash
from huggingface_hub import constants

from ..notices import notify

RECORD = np.dtype([("key", "<u8", 2), ("logps", "<f4", 2), ("check", "<u8")])
FORMAT = "v1"


def store_folder(setting: str | None) -> Path | None:
    if setting == "off":
        return None
    return Path(setting).expanduser() if setting else Path(constants.HF_HOME, "trl_dpo_ext", "reference_scores")


def _checksums(records: np.ndarray) -> np.ndarray:
    total = np.full(len(records), 0x9E3779B97F4A7C15, np.uint64)
    for word in records.view("<u8").reshape(-1, 4).T[:3]:
        total = (total ^ word) * np.uint64(0xBF58476D1CE4E5B9)
        total ^= total >> np.uint64(31)
    return total


def _keys(digest: bytes, pairs: int) -> list[bytes]:
    return [xxhash.xxh3_128_digest(digest, seed=pair) for pair in range(pairs)]


def _read(path: Path) -> np.ndarray:
    try:
        data = path.read_bytes()
    except OSError:
        data = b""
    records = np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)
    return records[_checksums(records) == records["check"]]


class ScoreStore:
    """The scores of one reference, by the digest of a group. Without a folder they last for this run only."""

    def __init__(self, root: Path | None, reference_key: str, writes: bool = True) -> None:
        folder = root and root / FORMAT / reference_key
        self._file = folder / f"{uuid.uuid4().hex}.scores" if folder and writes else None
        self._new: dict[bytes, bytes] = {}
        try:
            files = sorted(folder.glob("*.scores")) if folder else []
        except OSError:
            files = []
        parts = list(map(_read, files))
        records = np.concatenate([np.zeros(0, RECORD), *parts])
        order = np.argsort(records["key"][:, 0], kind="stable")
        self._old, self._origins = records[order], np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]
        self._index = np.ascontiguousarray(self._old["key"][:, 0])
        self.unproven, self._trusted = {number for number, part in enumerate(parts) if len(part)}, set[int]()

    def _on_disk(self, key: bytes) -> dict[int, bytes]:
        """A pair's scores, by the number of each file that has them."""
        found: dict[int, bytes] = {}
        at = self._index.searchsorted(np.frombuffer(key, "<u8")[0])
        while (record := self._old[at : at + 1].tobytes())[:8] == key[:8]:
            found |= {int(self._origins[at]): record[16:24]} if record[:16] == key else {}
            at += 1
        return found

    def _find(self, key: bytes) -> bytes | None:
        if key in self._new:
            return self._new[key]
        return next((value for file, value in self._on_disk(key).items() if file in self._trusted), None)

    def unproven_files_of(self, digest: bytes) -> set[int]:
        return self.unproven & self._on_disk(_keys(digest, 1)[0]).keys()

    def prove(self, fresh: Iterable[tuple[bytes, np.ndarray, np.ndarray]]) -> bool:
        """Settles the files that hold these groups, given their scores and tolerances. False if any file differs."""
        agreeing, differing = set[int](), set[int]()
        for digest, logps, tolerances in fresh:
            for key, pair, tolerance in zip(_keys(digest, len(logps)), logps, tolerances, strict=True):
                for file, value in self._on_disk(key).items():
                    close = (np.abs(np.frombuffer(value, "<f4") - pair) <= tolerance).all()
                    (agreeing if close else differing).add(file)
        self._trusted |= (agreeing - differing) & self.unproven
        stale, self.unproven = differing & self.unproven, self.unproven - agreeing - differing
        return not stale

    def get(self, digest: bytes, pairs: int) -> np.ndarray | None:
        found = [value for key in _keys(digest, pairs) if (value := self._find(key)) is not None]
        return np.frombuffer(b"".join(found), "<f4").reshape(pairs, 2) if len(found) == pairs else None

    def put(self, scores: Iterable[tuple[bytes, np.ndarray]]) -> None:
        new = {
            key: pair.astype("<f4").tobytes()
            for digest, logps in scores
            if np.isfinite(logps).all()
            for key, pair in zip(_keys(digest, len(logps)), logps, strict=True)
        }
        self._new.update(new)
        if self._file is None or not new:
            return
        records = np.frombuffer(bytearray(b"".join(key + value + bytes(8) for key, value in new.items())), RECORD)
        records["check"] = _checksums(records)
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                file.write(records.tobytes())
        except OSError as error:
            notify(f"reference scores cannot be saved ({error}), so later runs will recompute them. See `ref_store`.")
            self._file = None
