"""Lengths, bad rows, splits and what start-up says."""

import dataclasses
import json
import re

import pytest

from tests import tiny
from tests.data.helpers import chat, jsonl, tokens
from trainer.config import load_config
from trainer.data import load_corpus
from trainer.errors import UserError


def test_samples_around_the_limit_are_kept_whole_or_dropped(load, decode):
    rows = [chat("Q", "a" * size) for size in (49, 50, 51)]
    limit = len(load(rows).train[1].samples[0].tokens)
    corpus = load(rows, max_length=limit, max_dropped_fraction=0.5)
    samples = [sample for record in corpus.train for sample in record.samples]
    assert [len(sample.tokens) for sample in samples] == [limit - 1, limit]
    assert [decode(s.tokens[s.trained]) for s in samples] == ["a" * n + "<|im_end|>" for n in (49, 50)]
    assert corpus.summary["dropped"] == {
        "bad_rows": 0,
        "too_long_rows": 1,
        "too_long_samples": 1,
        "too_long_targets": 52,
    }
    assert [corpus.summary[key] for key in ("records", "rejected_records", "targets")] == [2, 1, 101]
    assert f"data.max_length={limit + 1} would keep them all" in corpus.describe()[-1]


def test_earlier_turns_that_fit_are_kept(load):
    corpus = load([chat("Q", "A" * 40, "long " * 40, "B")], max_length=100)
    assert tokens(corpus.train) == tokens(load([chat("Q", "A" * 40)]).train)
    assert (corpus.summary["truncated_records"], corpus.summary["rejected_records"]) == (1, 0)


def test_losing_over_a_tenth_of_the_targets_stops_with_the_lengths_that_work(load):
    rows = [chat("Q", "a" * 50)] * 10 + [chat("Q", "a" * 200), chat("Q" * 500, "a")]
    with pytest.raises(UserError, match=r"drops 28.5% of the targets") as error:
        load(rows, max_length=100)
    everything, enough = map(int, re.findall(r"max_length=(\d+) keeps", str(error.value)))
    assert [len(load(rows, max_length=n).train) for n in (enough, everything - 1, everything)] == [11, 11, 12]
    with pytest.raises(UserError, match="drops"):
        load(rows, max_length=enough - 1)
    with pytest.raises(UserError, match=r"drops 100.0%"):
        load(rows, max_length=5, max_dropped_fraction=1)


def test_bad_rows_are_all_counted_and_can_be_skipped(load, write):
    path = write("".join(jsonl([chat(f"Q{i}", "A")]) + "{oops\n" for i in range(12)))
    with pytest.raises(UserError, match=r"12 of the 24 rows(?s:.*)jsonl:10: not valid JSON.*\n  and 7 more"):
        load(path)
    corpus = load(path, skip_bad_rows=True)
    assert [int(record.origin.rpartition(":")[2]) for record in corpus.train] == list(range(1, 24, 2))
    assert corpus.summary["rejected_records"] == 12
    assert "Skipped 12 bad rows:" in corpus.describe()
    with pytest.raises(UserError, match="1 of the 1 rows"):
        load(write("{oops\n"), skip_bad_rows=True)


def rollouts(prompts, each):
    return [chat(f"Q{i}", "<think>R</think>" * (j % 2) + f"A{j}") for j in range(each) for i in range(prompts)]


def test_eval_fraction_holds_out_whole_prompts_across_sources(settings, write, decode):
    rows = rollouts(40, 4)
    paths = [write(rows[:100], "a.jsonl"), write(rows[100:], "b.jsonl")]
    corpus = load_corpus(settings(paths, eval_fraction=0.1))
    train, held = (
        {re.search(r"Q\d+", decode(record.samples[0].tokens))[0] for record in split}
        for split in (corpus.train, corpus.eval)
    )
    assert (len(corpus.train), len(corpus.eval), len(train), len(held), train & held) == (
        144,
        16,
        36,
        4,
        set(),
    )
    assert [record.index for record in corpus.eval] == list(range(16))
    assert tokens(load_corpus(settings(paths, eval_fraction=0.1, train={"seed": 5})).eval) == tokens(corpus.eval)


def test_a_small_eval_fraction_leaves_neither_side_empty(load):
    assert [len(load(rollouts(3, 1), eval_fraction=f).eval) for f in (0.01, 0.99)] == [1, 2]
    with pytest.raises(UserError, match="the same one"):
        load(rollouts(1, 4), eval_fraction=0.5)


def test_prompts_on_both_sides_are_reported(load, write):
    corpus = load(rollouts(3, 1), eval_path=write([chat("Q1", "other"), chat("new", "A")], "e.jsonl"))
    assert "1 evaluation records have a prompt that is also in the training data." in corpus.describe()


def test_either_path_may_be_missing_but_not_both(settings, write):
    corpus = load_corpus(settings(None, eval_path=write(rollouts(3, 1))))
    assert (len(corpus.train), len(corpus.eval)) == (0, 3)
    with pytest.raises(UserError, match=r"data\.path is not set"):
        load_corpus(settings(None))


def test_serving_follows_the_mode_that_most_turns_are_trained_in(load, write):
    plain = load(rollouts(2, 3))
    assert plain.summary["turns"] == {"thinking_on": 2, "thinking_off": 4}
    assert any("thinking on by default, but 4 turns" in line for line in plain.describe())
    assert json.loads(json.dumps(dataclasses.asdict(plain.serving))) == {
        "template": tiny.template("qwen3_5_think"),
        "stop_token_ids": [257],
        "stop_strings": [],
        "thinking": False,
    }
    thinking = load([chat("Q", "<think>R</think>A")])
    assert thinking.serving.thinking is True
    assert not any("by default" in line for line in thinking.describe())
    assert load(rollouts(2, 1), chat_template=write(tiny.template("qwen2_5"), "t.jinja")).serving.thinking is None


def test_the_demo_set(model, tmp_path, decode):
    corpus = load_corpus(load_config([f"model.path={model}", f"cache.dir={tmp_path}", "data=demo"]))
    assert (len(corpus.train), len(corpus.eval), corpus.summary["turns"]["thinking_on"]) == (270, 30, 270)
    for record in corpus.train:
        text = decode(record.samples[0].tokens)
        boxes, each, verb, change = re.search(r"(\d+) boxes of (\d+) \w+ and (\w+) (\d+)", text).groups()
        assert f"You have {int(boxes) * int(each) + int(change) * (1 if verb == 'get' else -1)} " in text


def test_a_users_path_replaces_all_of_a_presets_choices():
    assert load_config(["data=reasoning"]).data.train_sources[0].limit == 3930
    (source,) = load_config(["data=reasoning", "data.path=mine.jsonl"]).data.train_sources
    assert source.model_dump(exclude_defaults=True) == {"path": "mine.jsonl"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.columns.promt=q", "Did you mean 'data.columns.prompt'"),
        ("data.path=[{path: a.jsonl, wieght: 2}]", "wieght"),
        ("data.path=[{path: a.jsonl, weight: 0}]", "weight=0 is not valid"),
        ("data.path=[a/x.jsonl, b/x.jsonl]", "two sources .* called 'x'"),
        ("data.date=tomorrow", "YYYY-MM-DD"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config([override])
