import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.packing import Cost, Example, Packer, build_forest
from trainer.packing.balance import GATHERED_PER_TOKEN

COST = Cost(token=1, pair=1e-4, target=0.1)


def example(tokens):
    return Example(np.array(tokens, np.int32), np.arange(len(tokens)), np.roll(tokens, -1).astype(np.int64))


def rollouts(rng, prompts, answers, prompt_length, answer_length):
    stems = [rng.integers(0, 50_000, prompt_length) for _ in range(prompts)]
    return [
        example([*stem, *rng.integers(0, 50_000, rng.integers(*answer_length))])
        for stem in stems
        for _ in range(answers)
    ]


def forests(packer, examples, ranks):
    dealt = [packer.deal([[each] for each in examples], ranks, rank) for rank in range(ranks)]
    share = packer.mode == "tree"
    return [[build_forest([examples[i] for i in chosen], share) for chosen in ours if chosen] for ours in dealt]


sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=30)


@settings(derandomize=True, database=None, deadline=None)
@given(sequences)
def test_a_forest_holds_each_distinct_prefix_once(sequences):
    forest = build_forest([example(each) for each in sequences], share=True)

    def prefix(node):
        return () if node < 0 else (*prefix(forest.parents[node]), forest.tokens[node])

    prefixes = [tuple(each[: i + 1]) for each in sequences for i in range(len(each))]
    assert sorted(map(prefix, range(len(forest.tokens)))) == sorted(set(prefixes))
    assert [prefix(node) for node in forest.nodes[forest.slots]] == prefixes
    assert forest.positions.tolist() == [len(prefix(node)) - 1 for node in range(len(forest.tokens))]
    assert forest.labels[forest.slots].tolist() == [label for each in sequences for label in np.roll(each, -1)]


@settings(derandomize=True, database=None, deadline=None)
@given(sequences, st.sampled_from(["tree", "flat", "none"]), st.integers(1, 40), st.integers(1, 5), st.booleans())
def test_every_example_runs_once_within_the_budget_and_in_lockstep(sequences, mode, budget, ranks, synchronous):
    examples, packer = [example(each) for each in sequences], Packer(mode, budget, COST, synchronous)
    dealt = [packer.deal([[each] for each in examples], ranks, rank) for rank in range(ranks)]
    assert len({len(ours) for ours in dealt}) == 1
    assert sorted(i for ours in dealt for chosen in ours for i in chosen) == list(range(len(examples)))
    for chosen in (chosen for ours in dealt for chosen in ours if len(chosen) > 1):
        assert mode != "none"
        assert len(build_forest([examples[i] for i in chosen], mode == "tree").tokens) <= budget


def test_a_tree_over_the_budget_is_split_and_repeats_its_prefix():
    examples = [example([*range(100), *[1000 + i] * 50]) for i in range(6)]
    ((first, second),) = forests(Packer("tree", 250, COST), examples, ranks=1)
    assert len(first.tokens) == len(second.tokens) == 100 + 3 * 50


def test_gathered_rows_are_bounded_too():
    examples = [example([*range(900), 1000 + i]) for i in range(64)]
    dealt = Packer("tree", 1000, COST).deal([[each] for each in examples], 1, 0)
    assert max(map(len, dealt)) == 1000 * GATHERED_PER_TOKEN // 901


def test_rollouts_of_a_prompt_stay_together():
    examples = rollouts(np.random.default_rng(0), 32, 5, 200, (20, 60))
    computed = sum(len(forest.tokens) for ours in forests(Packer("tree", 4096, COST), examples, 4) for forest in ours)
    assert computed < 1.05 * len(build_forest(examples, share=True).tokens)


@pytest.mark.parametrize(
    ("shape", "excess"),
    [
        ((400, 1, 1, (100, 4096)), 0.015),
        ((2000, 1, 30, (50, 400)), 0.015),
        ((200, 5, 100, (50, 200)), 0.015),
        ((50, 8, 1500, (200, 2000)), 0.03),
        ((26, 4, 3000, (500, 3000)), 0.04),  # about three answers a rank
    ],
)
def test_the_dearest_rank_is_close_to_the_mean(shape, excess):
    dealt = forests(Packer("tree", 8192, COST), rollouts(np.random.default_rng(0), *shape), ranks=32)
    work = [sum(map(COST.of, ours)) for ours in dealt]
    assert max(work) < (1 + excess) * np.mean(work)
