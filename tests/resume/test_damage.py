"""Each kind of stored file is damaged in turn. A command then gives the undamaged result, or a refusal that says where.

For each kind and harm, a seed picks the file and the place. ESPALIER_DAMAGE_SEEDS=20 tries that many seeds.
"""

import contextlib
import io
import json
import os
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import trainer.cli.eval
import trainer.cli.export
import trainer.cli.train
from tests import tiny
from tests.damage import HARMS, damage
from tests.export.kit import run_command
from tests.resume import kit
from trainer.distributed.job import Job
from trainer.errors import UserError
from trainer.metrics.writer import Writer
from trainer.training.step import Run

SEEDS = range(int(os.environ.get("ESPALIER_DAMAGE_SEEDS", 1)))
COMMON = "model.path=base compile=off adapter.rank=2 train.batch_size=2 optim.lr=0.01 checkpoint.every_steps=1"
SFT = "data.path=chats.jsonl run.dir=sft train.max_steps=1"
DPO = "data.path=pairs.jsonl data.eval_path=held.jsonl run.dir=run objective=dpo train.init_from=sft/final"
# kind -> its files, and what a refusal must mention. With None, there is no reason to refuse.
KINDS = {
    "checkpoint tensors": ("run/checkpoint-{step}/*.distcp", "checkpoint-{step}"),
    "checkpoint records": ("run/checkpoint-{step}/*.json run/checkpoint-{step}/.metadata", "checkpoint-{step}"),
    "base weights": ("base/model*", "base"),
    "base config": ("base/config.json base/generation_config.json", "base|tokenizer"),
    "tokenizer": ("base/tokenizer* base/chat_template.jinja", "base|tokenizer|template"),
    "token cache": ("cache/tokens/*/*", None),
    "reference scores": ("run/reference-*.npz", None),
    "reference model": ("run/reference-model/*", "reference"),
    "starting weights": ("sft/final/adapter_*", "sft/final"),
    "final weights": ("run/final/**/*.safetensors", "final"),
    "final's other files": ("run/final/*.j*", "final"),
    "final's settings": ("run/final/export.json run/final/chat_template.jinja", "final"),
    "merged model": ("run/merged/model.safetensors run/merged/tokenizer.json", "merged|tokenizer"),
    "finished.json": ("run/finished.json", "finished.json"),
    "settings and logs": ("run/config.yaml run/train*.json", None),
}
BASE = ["base weights", "base config", "tokenizer"]
CHECKPOINT = ["checkpoint tensors", "checkpoint records"]
FINAL = ["final weights", "final's other files", "final's settings"]


def train(settings):
    run_command(trainer.cli.train, Path("cache").absolute(), *COMMON.split(), *settings.split())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def resume():
    train(DPO)
    return files_in("run/final"), kit.history(Path("run"))


def train_again():
    train(DPO)
    return files_in("run/final")


def merge():
    trainer.cli.export.main(["run", "merged", "--merge"])
    return files_in("merged")


def train_on_merged():
    train(f"{SFT} model.path=run/merged run.dir=next")
    return kit.history(Path("next"))


def score(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_command(trainer.cli.eval, Path("cache").absolute(), "compile=off", *arguments)
    return json.loads(output.getvalue())["eval_loss"]


def score_run():
    return score("run")


def score_final():
    return score("run/final", "objective=dpo", "data.path=held.jsonl")


# command -> the steps that the run has taken of its 3, and the kinds of file that the command reads
COMMANDS = {
    resume: (2, [kind for kind in KINDS if kind not in [*FINAL, "merged model", "finished.json"]]),
    train_again: (3, [*FINAL, "finished.json", "checkpoint records", "settings and logs"]),
    merge: (3, [*BASE, *CHECKPOINT, "finished.json"]),
    score_run: (3, ["base weights", *CHECKPOINT, "reference model"]),
    score_final: (3, ["base weights", "final weights", "final's settings"]),
    train_on_merged: (3, ["merged model"]),
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """stage(step) is a folder with all files as they were at that step; stage.sound holds the commands' results."""
    kept = tmp_path_factory.mktemp("damage")
    work = kept / "work"  # always the same path, since records hold it

    def stage(step):
        for entry in work.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        shutil.copytree(kept / str(step), work, dirs_exist_ok=True)

    work.mkdir()
    with (
        contextlib.chdir(work),
        # Drawing report.html would take most of the time, and nothing reads it.
        mock.patch("trainer.metrics.report.page.write_report"),
        mock.patch.object(Writer, "_draw"),
    ):
        tiny.save_model("llama_tied", "base", torch.bfloat16, num_hidden_layers=1)
        kit.write_chats(Path("chats.jsonl"), 2)
        kit.write_chats(Path("pairs.jsonl"), 6, pairs=True)
        kit.write_chats(Path("held.jsonl"), 2, seed=1, pairs=True)
        train(SFT)
        with (
            mock.patch.object(Run, "step", autospec=True, side_effect=Run.step) as steps,
            mock.patch.object(Job, "stop_reason", lambda *_: "it is told to" if steps.call_count == 2 else None),
        ):
            train(DPO)
        shutil.copytree(work, kept / "2")
        train(DPO)
        trainer.cli.export.main(["run", "run/merged", "--merge"])
        shutil.copytree(work, kept / "3")
        stage.sound = {}
        for command, (step, _) in COMMANDS.items():
            stage(step)
            stage.sound[command] = command()
        yield stage


@pytest.mark.parametrize(
    ("command", "kind"), [(command, kind) for command, (_, kinds) in COMMANDS.items() for kind in kinds]
)
def test_damage_ends_in_the_same_result_or_a_refusal(stage, command, kind, subtests):
    step, (patterns, named) = COMMANDS[command][0], KINDS[kind]
    for seed in SEEDS:
        for harm in HARMS:
            stage(step)
            rng = random.Random(f"{seed} {command.__name__} {kind} {harm}")
            files = [path for pattern in patterns.format(step=step).split() for path in Path().glob(pattern)]
            path = rng.choice(sorted(path for path in files if path.read_bytes().strip(b"\0")))
            with subtests.test(f"{path}: {harm}, seed {seed}"):
                damage(path, harm, rng)
                try:
                    result = command()
                except UserError as refusal:
                    assert named and re.search(named.format(step=step), str(refusal)), refusal
                else:
                    assert result == stage.sound[command]
