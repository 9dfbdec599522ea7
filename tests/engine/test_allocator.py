import platform
import resource

import psutil
import pytest
import torch

from trl_dpo_ext.engine import allocator

pytestmark = pytest.mark.skipif(allocator._glibc() is None, reason=f"needs untuned glibc, not {platform.libc_ver()}")
SIZE = 200 << 20


def faults_of_a_large_tensor():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(SIZE, dtype=torch.uint8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_memory_is_reused_inside_and_given_back_after():
    cpu, process = torch.device("cpu"), psutil.Process()
    with allocator.reusing_memory(cpu):
        with allocator.reusing_memory(cpu):
            faults_of_a_large_tensor()
        reused, held = min(faults_of_a_large_tensor() for _ in range(20)), process.memory_info().rss
    assert process.memory_info().rss < held - SIZE / 2
    assert reused < faults_of_a_large_tensor() / 10
