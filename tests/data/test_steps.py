from collections import Counter

import pytest

from tests.data.helpers import chat
from trainer.data import Steps, load_corpus


@pytest.fixture
def steps(settings, write):
    """steps(rows or a list of sources, batch size, ...) is every step's records."""

    def steps(path, batch_size, train=None, backwards=False, **data):
        config = settings(path, train={"batch_size": batch_size, **(train or {})}, **data)
        plan = Steps(load_corpus(config), config)
        numbers = range(1, plan.total + 1)
        found = {step: plan.records(step) for step in (reversed(numbers) if backwards else numbers)}
        return [found[step] for step in numbers]

    return steps


def rows(count):
    return [chat(f"Q{i}", "A") for i in range(count)]


def indices(steps):
    return [[record.index for record in step] for step in steps]


def flat(steps):
    return [index for step in indices(steps) for index in step]


def test_each_epoch_uses_every_record_once_in_a_new_order(steps, write):
    run = steps(write(rows(10)), 4, {"epochs": 2})
    assert [len(step) for step in run] == [4, 4, 2] * 2
    assert sorted(flat(run[:3])) == sorted(flat(run[3:])) == list(range(10))
    assert flat(run[:3]) != flat(run[3:])


def test_steps_depend_on_the_seed_and_not_on_the_order_of_asking(steps, write):
    path = write(rows(10))
    run = indices(steps(path, 4, {"max_steps": 8}))
    assert len(run) == 8
    assert indices(steps(path, 4, {"max_steps": 8}, backwards=True)) == run
    assert indices(steps(path, 4, {"epochs": 2})) == run[:6]
    assert indices(steps(path, 4, {"max_steps": 8, "seed": 1})) != run
    assert indices(steps(path, 4, shuffle=False)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("grouped", [False, True])
def test_a_weight_is_how_often_each_record_is_used_in_an_epoch(steps, write, grouped):
    mix = [
        {"path": write(rows(6), "small.jsonl"), "weight": 2},
        {"path": write(rows(24), "big.jsonl"), "weight": 0.25, "name": "web"},
    ]
    run = steps(mix, 6, {"epochs": 4}, group_by_prompt=grouped)
    assert len(run) == 12
    assert Counter(record.source for step in run[:3] for record in step) == {"small": 12, "web": 6}
    assert Counter(flat(run)) == dict.fromkeys(range(6), 8) | dict.fromkeys(range(6, 30), 1)
    assert any(len({record.source for record in step}) == 2 for step in run)


@pytest.mark.parametrize("shuffle", [True, False])
def test_rollouts_of_a_prompt_share_a_step(steps, write, shuffle):
    sizes = [5, 1, 3, 8, 5, 2, 20, 5, 4]
    prompts = [prompt for rollout in range(20) for prompt, size in enumerate(sizes) if rollout < size]
    path = write([chat(f"Q{prompt}", f"A{i}") for i, prompt in enumerate(prompts)])
    run = steps(path, 8, {"epochs": 5}, group_by_prompt=True, shuffle=shuffle)
    assert len(run) == 5 * 7
    assert all(0 < len(step) < 16 for step in run)
    for epoch in (run[start : start + 7] for start in range(0, 35, 7)):
        assert sorted(flat(epoch)) == list(range(53))
        spread = Counter(prompt for step in indices(epoch) for prompt in {prompts[i] for i in step})
        assert spread.pop(6) <= 3  # 20 rollouts cannot share a step of 8
        assert set(spread.values()) == {1}


def test_an_epochs_size_follows_the_weights(settings, write):
    config = settings([{"path": write(rows(6)), "weight": 3}])
    corpus = load_corpus(config)
    steps = Steps(corpus, config)
    assert (steps.epoch_records, steps.epoch_tokens) == (18, 3 * corpus.summary["tokens"])
