"""Which files a name stands for."""

import json
import re

import pyarrow as pa
import pytest

from tests.data.helpers import chat, tokens
from trainer.cli import submit
from trainer.config import Config
from trainer.config.data import Source
from trainer.data.read import sources
from trainer.data.read.sources import dataset_repo
from trainer.errors import UserError
from trainer.resources import hub
from trainer.utils.files import read_note, write_note

ROWS = [chat("Q", "A"), chat("P", "B")]


@pytest.mark.parametrize("name", ["Test", "myValidation"])
def test_held_out_files_are_never_trained_on(load, write, tmp_path, name):
    write(ROWS, "set/Train.jsonl")
    write(ROWS, f"set/{name}.jsonl")
    with pytest.raises(UserError, match="named like held-out data"):
        load(tmp_path / "set")


@pytest.mark.parametrize("held", ["Test.jsonl", "Dev/0.jsonl", "testset.jsonl", "held-out.jsonl"])
def test_nor_are_they_if_a_card_or_the_user_says_train(load, write, tmp_path, held):
    write(ROWS, "set/Train.jsonl")
    write(ROWS, f"set/{held}")
    write("---\nconfigs:\n- config_name: default\n  data_files: '**/*.jsonl'\n---\n", "set/README.md")
    with pytest.raises(UserError, match=f"includes {held}, which is named like held-out data"):
        load(tmp_path / "set", split="train")


@pytest.mark.parametrize(
    ("splits", "split"),
    [
        ({"train": ["Train.csv", "Test.csv"]}, "train"),
        ({"train": ["Train.csv", "VALIDATION.csv"], "test": ["test.csv"]}, None),
        ({"train": ["all.csv", "Eval/0.csv"]}, None),
        ({"test": ["test.csv"]}, None),
    ],
)
def test_a_hub_sets_held_out_files_are_never_trained_on(monkeypatch, tmp_path, splits, split):
    """`splits` is what `datasets` makes of such names."""
    urls = {name: [f"hf://datasets/org/set@abc/{file}" for file in files] for name, files in splits.items()}
    monkeypatch.setattr(sources, "_splits", lambda *_: urls)
    monkeypatch.setattr(hub, "_reachable", lambda: True)
    write_note(hub.Repo("dataset", "org/set", None, tmp_path).pin, {"commit": "abc"})
    with pytest.raises(UserError, match=r"held-out data.*hf download org/set"):
        sources.locate(Source(path="org/set", split=split), tmp_path)


def test_files_that_cannot_be_read_are_not_left_out_silently(load, write, tmp_path, caplog):
    write(ROWS, "set/a.jsonl")
    write("PK", "set/b.xlsx")
    assert len(load(tmp_path / "set").train) == 2
    assert "b.xlsx" in caplog.text


def test_an_evaluation_split_is_one_of_the_training_source(load, write, tmp_path):
    write(ROWS, "set/train.jsonl")
    write(ROWS[:1], "set/test.jsonl")
    corpus = load(tmp_path / "set", eval_split="test")
    assert (len(corpus.train), len(corpus.eval)) == (2, 1)
    with pytest.raises(UserError, match="has no split"):
        load(ROWS, eval_split="test")


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_arrow_formats(load, tmp_path, writer):
    table = pa.Table.from_pylist(ROWS)
    with writer(tmp_path / "rows.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=1)
    assert tokens(load(tmp_path / "rows.arrow").train) == tokens(load(ROWS).train)


def test_a_mistyped_path_is_no_hub_id_unless_it_was_pinned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    config = Config(model={"path": "mine/typo"}, train={"init_from": "mine/typo"}, cache={"dir": "cache"})
    finders = [hub.model_repo, hub.start_repo, lambda config: dataset_repo(Source(path="mine/typo"), config.cache_dir)]
    for find in finders:
        with pytest.raises(UserError, match="mine/typo does not exist"):
            find(config)
    for kind in ("model", "dataset"):
        write_note(hub.Repo(kind, "mine/typo", None, config.cache_dir).pin, {"commit": "abc"})
    assert [find(config).commit() for find in finders] == ["abc"] * 3


def test_submit_looks_for_the_starting_weights(model, write, tmp_path):
    paths = {"model.path": model, "data.path": write(ROWS), "cache.dir": tmp_path, "run.dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"train\.init_from=.* is not a folder"):
        submit.main([f"{key}={path}" for key, path in (paths | {"train.init_from": tmp_path / "gone"}).items()])


def test_a_single_weights_file_comes_before_an_index(write, tmp_path):
    write(json.dumps({"weight_map": {"a": "2.safetensors", "b": "1.safetensors"}}), hub.INDEX)
    assert hub.weight_files(tmp_path) == ["1.safetensors", "2.safetensors"]
    write("", "model.safetensors")
    assert hub.weight_files(tmp_path) == ["model.safetensors"]


def test_a_damaged_note_is_named(tmp_path):
    (note := tmp_path / "note.json").touch()
    with pytest.raises(UserError, match=re.escape(str(note))):
        read_note(note)
