"""Runs in checkpoint format 1 still open, resume and export.

format_1.tar.xz was written by commit a16b5f7. It holds a one-layer `base`, its data, and two finished runs of the
commands below. Never make it again with newer code.
"""

import json
import logging
import tarfile
from pathlib import Path

import pytest

import trainer.cli.train
from tests.export.kit import run_command
from tests.resume import kit
from trainer.checkpoint.store import find_checkpoint
from trainer.errors import UserError
from trainer.export.write import export

COMMON = "model.path=base compile=off adapter.rank=2 adapter.targets=[q_proj,up_proj] train.batch_size=2 "
COMMON += "optim.lr=0.01 optim.schedule=constant"
RUNS = {
    "sft": "data.path=chats.jsonl run.dir=sft",
    "dpo": "data.path=pairs.jsonl run.dir=dpo objective=dpo train.init_from=sft/final",
}
LONGER = "train.epochs=2", "train.extend=true"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def train(name, *overrides):
    run_command(trainer.cli.train, Path("cache").absolute(), *COMMON.split(), *RUNS[name].split(), *overrides)


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize("name", RUNS)
def test_it_is_finished_and_its_export_is_still_that_export(name):
    before = {path: path.read_bytes() for path in Path(name, "final").iterdir()}
    train(name)
    export(find_checkpoint(name), Path(name, "final"))
    assert {path: path.read_bytes() for path in Path(name, "final").iterdir()} == before
    export(find_checkpoint(name), Path("again"))
    assert Path("again/adapter_model.safetensors").read_bytes() == before[Path(name, "final/adapter_model.safetensors")]


def test_it_goes_on_with_its_reference_and_gains_the_full_digests(monkeypatch):
    said, references = [], list(Path("dpo").glob("reference-*"))
    monkeypatch.setattr(logging.getLogger("trainer.objectives.reference"), "info", lambda text, *_: said.append(text))
    train("dpo", *LONGER)
    train("dpo", "train.epochs=3", "train.extend=true")
    assert list(Path("dpo").glob("reference-*")) == references
    assert not any("Scoring" in text for text in said)

    train("dpo", "train.epochs=3", "run.dir=unbroken")
    losses = [[entry["loss"] for entry in kit.history(Path(run)) if "loss" in entry] for run in ("dpo", "unbroken")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert len(losses[0]) == 6
    assert json.loads(Path("dpo/checkpoint-6/manifest.json").read_text())["format"] == 2
    edit("base/generation_config.json", '"use_cache": true', '"use_cache": false')
    with pytest.raises(UserError, match=r"generation_config\.json changed"):
        train("dpo", "train.epochs=3")


def test_another_base_is_refused_by_the_sample_that_it_holds():
    edit("base/config.json", "1e-06", "1e-04")
    with pytest.raises(UserError, match="another base model: the config or the weights"):
        train("sft", *LONGER)
    with pytest.raises(UserError, match="not the one that was trained on"):
        export(find_checkpoint("sft"), Path("merged"), merge=True)


def test_its_rows_are_read_as_they_were():
    assert find_checkpoint("sft").config.data.legacy_reading
