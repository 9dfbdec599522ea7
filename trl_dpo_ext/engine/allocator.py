"""Keeps glibc from handing a pack's memory back to the system, which would clear every page again for the next."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # From <malloc.h>.
HOLDING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
# What glibc's own thresholds grow to once large blocks are freed. They cannot be read, and stop adapting once set.
USUAL = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65_536}
_holders = 0


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    tuned = any(name.startswith(("GLIBC_TUNABLES", "MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None


def release_memory() -> None:
    """Give back what is held, so that the system counts it as free."""
    if _holders and (libc := _glibc()) is not None:
        libc.malloc_trim(0)


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """On a CPU, what PyTorch's caching allocator does on a GPU. The memory goes back when the outermost block ends."""
    global _holders
    if device.type != "cpu" or (libc := _glibc()) is None:
        yield
        return
    for setting in HOLDING.items():
        libc.mallopt(*setting)
    _holders += 1
    try:
        yield
    finally:
        _holders -= 1
        if not _holders:
            for setting in USUAL.items():
                libc.mallopt(*setting)
            libc.malloc_trim(0)
