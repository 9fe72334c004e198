"""Runs in checkpoint format 1 still open, resume and export.

format_1.tar.xz was written by commit a16b5f7. It holds a one-layer `base`, its data, and runs of the commands
below, of which `stopped` got a signal after its first step. Never make it again with newer code.
"""

import json
import logging
import tarfile
from pathlib import Path

import pytest
import torch

import trainer.cli.export
import trainer.cli.report
import trainer.cli.train
from tests import plain
from tests.export.kit import run_command
from tests.resume import kit
from trainer.checkpoint import migrations
from trainer.checkpoint.records import export_record, read_record
from trainer.checkpoint.store import find_checkpoint
from trainer.errors import UserError
from trainer.export.write import export

COMMON = "model.path=base compile=off adapter.rank=2 adapter.targets=[q_proj,up_proj] train.batch_size=2 "
COMMON += "optim.lr=0.01 optim.schedule=constant"
RUNS = {
    "sft": "data.path=chats.jsonl run.dir=sft",
    "dpo": "data.path=pairs.jsonl run.dir=dpo objective=dpo train.init_from=sft/final",
    "full": "data.path=chats.jsonl run.dir=full adapter=none",
    "stopped": "data.path=chats.jsonl run.dir=stopped",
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


def losses(run):
    return [entry["loss"] for entry in kit.history(Path(run)) if "loss" in entry]


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_extends_exports_and_reports(name):
    stored = losses(name)
    assert len(stored) == (1 if name == "stopped" else 2)
    train(name)
    train(name, *LONGER)
    train(name, "train.epochs=2", "run.dir=unbroken")
    assert losses(name)[: len(stored)] == stored
    assert losses(name) == pytest.approx(losses("unbroken"), abs=1e-4) and len(losses(name)) == 4
    trainer.cli.export.main([name, "merged", "--merge"])
    assert not torch.equal(*(plain.load(folder).model.layers[0].mlp.up_proj.weight for folder in ("base", "merged")))
    trainer.cli.report.main([name, "-o", "page.html"])
    assert "<svg" in Path("page.html").read_text()


def test_a_renamed_key_is_migrated_wherever_it_is_stored(monkeypatch):
    """Today's keys stand in for new names. One key is renamed twice."""
    renamed = {"adapter.rank": "adapter.width", "adapter.width": "train.seed", "data.date": "run.name"}
    monkeypatch.setattr(migrations, "RENAMED", renamed)
    checkpoint, finished = find_checkpoint("sft"), read_record(Path("sft/finished.json"))
    assert (checkpoint.config.train.seed, checkpoint.config.adapter.rank) == (2, 16)
    for config in (checkpoint.contents["run"]["config"], finished["config"]):
        assert config["train"]["seed"] == 2 and not {"rank", "width"} & config["adapter"].keys()
    assert export_record(Path("sft/final"))["run"] == {"name": checkpoint.config.run.name}


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_it_is_finished_and_its_export_is_still_that_export(name):
    before = {path: path.read_bytes() for path in Path(name, "final").iterdir()}
    train(name)
    export(find_checkpoint(name), Path(name, "final"))
    assert {path: path.read_bytes() for path in Path(name, "final").iterdir()} == before
    export(find_checkpoint(name), Path("again"))
    assert Path("again/adapter_model.safetensors").read_bytes() == before[Path(name, "final/adapter_model.safetensors")]


def test_it_goes_on_with_its_reference_and_gains_the_full_digests(monkeypatch):
    said, references = [], list(Path("dpo").glob("reference-*"))
    monkeypatch.setattr(logging.getLogger("trainer.training.reference"), "info", lambda text, *_: said.append(text))
    train("dpo", *LONGER)
    train("dpo", "train.epochs=3", "train.extend=true")
    assert list(Path("dpo").glob("reference-*")) == references
    assert not any("Scoring" in text for text in said)

    train("dpo", "train.epochs=3", "run.dir=unbroken")
    assert losses("dpo") == pytest.approx(losses("unbroken"), abs=1e-4)
    assert len(losses("dpo")) == 6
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
