import numpy as np
import pytest

from trl_dpo_ext.data.groups import group_from_row
from trl_dpo_ext.engine.packing import Budget, cost, cut_rectangles, regroup, size, spread
from trl_dpo_ext.types import distinct_tokens


def random_groups(count, seed):
    rng = np.random.default_rng(seed)

    def tokens(typical):
        return rng.integers(5000, size=1 + int(min(rng.lognormal(np.log(typical), 0.7), 500))).tolist()

    system = tokens(20)[:20]
    prompts = [system + tokens(150) for _ in range(count)]
    rows = [
        {"prompt_ids": prompts[rng.integers(count)], "chosen_ids": tokens(80), "rejected_ids": tokens(80)}
        for _ in prompts
    ]
    return [group_from_row(row, 1024) for row in rows]


def tokens_of(groups):
    return distinct_tokens([tokens for group in groups for tokens in group.sequences])


@pytest.mark.parametrize("seed", range(10))
def test_packs_repeat_few_tokens(seed):
    groups = random_groups(16, seed)
    (packs,) = regroup(spread(groups, 1), Budget(1024, 4096))
    assert len(packs) > 1
    assert sum(map(tokens_of, packs)) <= 1.05 * tokens_of(groups)


@pytest.mark.parametrize("tree", [True, False])
@pytest.mark.parametrize("ranks", [1, 3, 8, 64])
def test_every_group_runs_once_within_the_limit_and_ranks_are_even(ranks, tree):
    groups = random_groups(8 * ranks, ranks)
    plans = regroup(spread(groups, ranks), Budget(1024, 1500, tree=tree))
    packs = [pack for plan in plans for pack in plan]
    assert sorted(id(group) for pack in packs for group in pack) == sorted(map(id, groups))
    assert all(len(pack) == 1 or size(pack, Budget(0, 0, tree=tree)) <= 1500 for pack in packs)
    # Rows of one prompt cost a rank less than they would apart.
    work = [cost([group for pack in plan for group in pack]) for plan in plans]
    assert max(work) <= 1.05 * sum(cost([group]) for group in groups) / ranks


@pytest.mark.parametrize(
    ("target", "limit", "widths"),
    [
        (1000, 9999, [[10, 12], [100, 110]]),  # A pass costs 100 tokens. A third saves 20, and one less pads 396.
        (100, 9999, [[10, 12], [100], [110]]),
        (9999, 9999, [[10, 12, 100, 110]]),
        (9999, 200, [[10, 12], [100], [110]]),
    ],
)
def test_rectangles_are_cut_where_padding_costs_more_than_a_pass(target, limit, widths):
    rows = [{"prompt_ids": [1] * (n - 1), "chosen_ids": [2], "rejected_ids": [3]} for n in (100, 10, 110, 12)]
    packs = cut_rectangles([group_from_row(row, None) for row in rows], Budget(target, limit, tree=False))
    assert sorted([group.longest for group in pack] for pack in packs) == widths
