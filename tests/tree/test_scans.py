import numpy as np
import pytest
import torch

from trl_dpo_ext.tree.build import build_tree
from trl_dpo_ext.tree.index import TreeIndex, TreeKernels
from trl_dpo_ext.tree.mixers import convolve, state_space
from trl_dpo_ext.tree.scans import CHUNK, plan_scans


def random_tree(seed):
    """Each sequence branches from an earlier one, often at or beside a whole chunk."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(1, 9, 3 * CHUNK, dtype=np.int32)]
    for _ in range(12):
        shared = rng.choice([rng.integers(4 * CHUNK), CHUNK * rng.integers(4) + rng.integers(2)])
        own = rng.integers(1, 9, rng.choice([1, CHUNK, rng.integers(1, 3 * CHUNK)]), dtype=np.int32)
        sequences.append(np.r_[sequences[rng.integers(len(sequences))][:shared], own])
    return sequences, build_tree(sequences)


def running_sum(x, dt, a, b, c, initial_states, **_):
    sums = x.cumsum(1) + (0 if initial_states is None else initial_states[:, None])
    return sums, sums[:, -1]


@pytest.mark.parametrize("seed", range(20))
def test_scans_and_convolutions_see_their_own_path_alone(seed):
    sequences, tree = random_tree(seed)
    index, x = TreeIndex(tree, TreeKernels()), torch.from_numpy(tree.tokens)[None].double()
    sums = state_space(running_sum, index, x, x, None, x, x)[0]
    taps = torch.tensor([[100.0, 10.0, 1.0]]).double()

    def causal(x, weight, dilation):
        return torch.conv1d(torch.nn.functional.pad(x, (2 * dilation, 0)), weight[None], dilation=dilation)

    digits = convolve(causal, index, x[None], taps, dilation=2)[0, 0]
    for tokens, path in zip(sequences, tree.paths, strict=True):
        assert sums[path].tolist() == tokens.cumsum().tolist()
        assert digits[path].tolist() == np.convolve(tokens, [1, 0, 10, 0, 100])[: len(tokens)].tolist()
    assert len(plan_scans(tree.runs).nodes) <= len(tree.tokens) + 2 * CHUNK * len(tree.runs)


def test_pairs_of_one_shape_take_two_calls_however_many_they_are():
    rng = np.random.default_rng(0)
    prompts = [np.r_[7, 7, rng.integers(99, size=100)] for _ in range(50)]
    tree = build_tree([np.r_[prompt, 100 + answer, [1] * 40] for prompt in prompts for answer in (0, 1)])
    assert [(batch.length, len(batch.ends)) for batch in plan_scans(tree.runs).batches] == [(96, 50), (64, 100)]
