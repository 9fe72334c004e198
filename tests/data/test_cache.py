import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests import tiny
from tests.damage import HARMS, damage
from tests.data.helpers import chat, tokens
from trainer.data import build, load_corpus
from trainer.errors import UserError
from trainer.utils import digests

ROWS = [chat("Q", "<think>R</think>A", "More", "B"), chat("P", "C")]
FORK = multiprocessing.get_context("fork")


def stores(tmp_path):
    return [path for path in (tmp_path / "cache/tokens").iterdir() if path.is_dir()]


def test_a_warm_start_needs_no_tokenizer_and_reports_the_new_path(load, write, monkeypatch):
    cold = load(ROWS)
    monkeypatch.delattr(build, "load_tokenizer")
    monkeypatch.delattr(build, "model_facts")
    warm = load(moved := write(ROWS, "moved/data.jsonl"))
    assert (tokens(warm.train), warm.fingerprint) == (tokens(cold.train), cold.fingerprint)
    assert (warm.summary, warm.serving) == (cold.summary, cold.serving)
    assert warm.train[1].origin == f"{moved}:2"


@pytest.mark.parametrize("large", [False, True])
def test_a_changed_file_is_tokenized_again_even_with_its_size_and_time(load, write, monkeypatch, large):
    path = write(ROWS)
    if large:
        monkeypatch.setattr(digests, "LARGE_FILE", os.stat(path).st_size)
        monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    before, stat = load(path), os.stat(path)
    write([ROWS[0], chat("P", "D")])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(path)
    assert tokens(after.train) != tokens(before.train)
    assert after.fingerprint != before.fingerprint


@pytest.mark.parametrize("remembered", [False, True])
def test_a_damaged_store_is_made_again(load, tmp_path, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(digests, "LARGE_FILE", 0)
        monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    rows, options = [*ROWS, {"x": 1}, chat("Q", "A" * 200)], {"skip_bad_rows": True, "max_dropped_fraction": 1}

    def files():
        load(rows, max_length=100, **options)
        (store,) = stores(tmp_path)
        return {path: path.read_bytes() for path in store.iterdir()}

    sound, rng = files(), random.Random(0)
    assert len(sound) == 8
    for path, harm in itertools.product([p for p in sorted(sound) if p.name == "tokens" or not remembered], HARMS):
        damage(path, harm, rng)
        assert files() == sound, (path.name, harm)


@pytest.mark.parametrize("undone", [False, True], ids=["kept", "undone"])
def test_an_edit_while_tokenizing_does_not_poison_the_cache(load, write, monkeypatch, decode, undone):
    path, write_store = write(ROWS), build.write_store

    def edited(*arguments):
        write([ROWS[0], chat("P", "D")])
        write_store(*arguments)
        if undone:
            write(ROWS)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"data\.jsonl changed while"):
        patch.setattr(build, "write_store", edited)
        load(path)
    assert "C<|im_end|>" in decode(load(write(ROWS)).train[1].samples[0].tokens)


def test_a_changed_template_or_tokenizer_at_the_same_path_rebuilds(load, write, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "model")
    seen = [load(ROWS, model=own)]
    (own / "chat_template.jinja").write_text(tiny.template("qwen3"))
    seen.append(load(ROWS, model=own))
    tokenizer = json.loads((own / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["A"], vocab["B"] = vocab["B"], vocab["A"]
    (own / "tokenizer.json").write_text(json.dumps(tokenizer))
    seen.append(load(ROWS, model=own))
    for prefix in "xy":
        seen.append(load(ROWS, model=own, chat_template=write(prefix + tiny.template("qwen3"), "t.jinja")))
    assert len({str(tokens(corpus.train)) for corpus in seen}) == len({c.fingerprint for c in seen}) == 5


@pytest.mark.parametrize(
    "option",
    [
        {"train_on": "last"},
        {"thinking": "on"},
        {"renderer": "role_colon"},
        {"limit": 1},
        {"max_length": 50, "max_dropped_fraction": 1},
        {"eval_fraction": 0.5},
    ],
    ids=str,
)
def test_a_changed_option_changes_the_tokens_and_the_fingerprint(load, option):
    before, after = load(ROWS), load(ROWS, **option)
    assert tokens(after.train) != tokens(before.train)
    assert after.fingerprint != before.fingerprint


def test_the_order_of_steps_is_in_the_fingerprint(settings, write):
    path = write(ROWS)
    configs = [settings(path), settings(path, shuffle=False), settings(path, group_by_prompt=True)]
    configs.append(settings([{"path": path, "weight": 2}]))
    assert len({load_corpus(config).fingerprint for config in configs}) == 4


def test_the_date_counts_only_if_the_template_prints_it(load, settings, write, tmp_path, decode):
    config = settings(write(ROWS))
    assert load_corpus(config).fingerprint == load(ROWS, date="2001-02-03").fingerprint
    assert config.data.date is not None
    assert len(stores(tmp_path)) == 1
    template = write('{{ strftime_now("%Y") }}' + tiny.template("qwen3"), "t.jinja")
    for year in ("2001", "2002", "2001"):
        corpus = load(ROWS, chat_template=template, date=f"{year}-02-03")
        assert decode(corpus.train[0].samples[0].tokens).startswith(year)
    assert len(stores(tmp_path)) == 3


def test_chunks_and_cores_do_not_change_the_result(load, monkeypatch, tmp_path):
    rows = [chat(f"Q{i}", "A" * (i % 90)) if i % 7 else {"x": i} for i in range(100)]
    options = {"skip_bad_rows": True, "max_length": 100, "max_dropped_fraction": 1}
    alone = load(rows, **options)
    expected = (tokens(alone.train), [r.origin for r in alone.train], alone.summary, alone.fingerprint)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(build, "CHUNK_ROWS", 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    spread = load(rows, **options)
    assert (
        tokens(spread.train),
        [r.origin for r in spread.train],
        spread.summary,
        spread.fingerprint,
    ) == expected


def test_of_ranks_that_start_together_one_tokenizes(settings, write, monkeypatch):
    config, results, together = settings(write(ROWS)), FORK.SimpleQueue(), FORK.Barrier(4)
    builds, write_store = FORK.Value("i", 0), build.write_store

    def slow(*arguments):
        with builds.get_lock():
            builds.value += 1
        time.sleep(0.3)
        write_store(*arguments)

    def rank():
        together.wait()
        results.put(load_corpus(config).fingerprint)

    monkeypatch.setattr(build, "write_store", slow)
    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
    assert {results.get() for _ in ranks} == {load_corpus(config).fingerprint}
    assert builds.value == 1


def test_a_job_killed_while_tokenizing_leaves_nothing_in_the_way(settings, write, monkeypatch, tmp_path):
    config, working = settings(write(ROWS)), FORK.Event()

    def job():
        monkeypatch.setattr(build, "CHUNK_ROWS", 1)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
        monkeypatch.setattr(build.Encoder, "__call__", lambda *_: (working.set(), time.sleep(600)))
        load_corpus(config)

    process = FORK.Process(target=job)
    process.start()
    assert working.wait(60)
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert len(load_corpus(config).train) == 2
    assert len(stores(tmp_path)) == 1
    assert len(workers) == 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 1)[1])


def test_a_cache_that_cannot_be_written_is_named(settings, write):
    config = settings(path := write(ROWS))
    config.cache.dir = str(Path(path) / "cache")
    with pytest.raises(UserError, match=r"Cannot write the cache .* cache\.dir"):
        load_corpus(config)
