import random

import numpy as np
import pytest
import tiny
import torch

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine.precision import Precision
from trl_dpo_ext.engine.scorer import Scorer
from trl_dpo_ext.tree.build import build_tree
from trl_dpo_ext.types import Pack


def test_a_tree_by_hand():
    tree = build_tree([np.array(s, np.int32) for s in ([5, 6, 8, 9], [5, 6, 7], [5, 6], [4])])
    assert tree.tokens.tolist() == [4, 5, 6, 7, 8, 9]
    assert tree.positions.tolist() == [0, 0, 1, 2, 2, 3]
    assert [path.tolist() for path in tree.paths] == [[1, 2, 4, 5], [1, 2, 3], [1, 2], [0]]


def awkward_rows(rng):
    def tokens(most):
        return rng.choices([5, 6, 257], k=rng.randint(1, most))

    prompt, answer = tokens(12), tokens(12)
    rows = [
        (prompt, answer, answer + tokens(4)),  # One answer is a prefix of the other.
        (prompt, answer, answer),  # Identical answers, and a repeated prompt.
        (tokens(1), tokens(1), tokens(1)),  # One token each.
        (prompt + answer[:1], tokens(9), tokens(9)),  # A prompt that runs into another row's answer.
        *((tokens(12), tokens(12), tokens(12)) for _ in range(rng.randint(0, 3))),
    ]
    rng.shuffle(rows)
    return rows


@pytest.mark.parametrize("seed", range(20))
def test_awkward_trees_match_one_sequence_at_a_time(seed):
    rows = awkward_rows(random.Random(seed))
    model = tiny.model(["llama", "mistral"][seed % 2], seed).to(tiny.DEVICE)
    factors = torch.randn(len(rows), 2, device=tiny.DEVICE)
    plain = torch.stack([torch.stack([tiny.one_logp(model, p, c), tiny.one_logp(model, p, r)]) for p, c, r in rows])
    seen = tiny.count_tokens(model)
    groups = [group_from_row({"prompt_ids": p, "chosen_ids": c, "rejected_ids": r}, None) for p, c, r in rows]
    result = Scorer(Precision(model.device), tree=True)(model, Pack(groups))
    fast = torch.stack([result.chosen_logps, result.rejected_logps], dim=1)

    torch.testing.assert_close(fast, plain, rtol=0, atol=5e-5)
    gradients = [torch.autograd.grad((x * factors).sum(), list(model.parameters())) for x in (fast, plain)]
    assert tiny.error(*(torch.cat([g.flatten() for g in each]) for each in gradients)) < 1e-5
    prefixes = {tuple((p + a)[:end]) for p, *answers in rows for a in answers for end in range(1, len(p + a))}
    assert seen == [len(prefixes)]
    assert all(fast[i, 0] == fast[i, 1] for i, (_, c, r) in enumerate(rows) if c == r)
