"""Whatever Transformers would load from a model's folder is used or refused."""

import contextlib
import json
import shlex
import shutil
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import save_file

import trainer.cli.train
from tests import plain, published, tiny
from tests.export import kit
from trainer.config import load_config
from trainer.errors import UserError
from trainer.export.write import export
from trainer.model.build import open_model
from trainer.model.weights import BaseWeights
from trainer.resources import hub


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def opened(folder, *overrides):
    config = load_config([f"model.path={folder}", *overrides])
    return open_model(config, hub.model_folder(config))


def take_weights(folder):
    weights = {key: x.clone() for key, x in published.tensors(folder).items()}
    for path in folder.glob("model*"):
        path.unlink()
    return weights


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(kit.read_json(folder / "config.json") | changes))


def test_an_adapter_is_refused_with_or_without_weights_beside_it(folder):
    peft.get_peft_model(plain.load(folder), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    with pytest.raises(UserError, match=r"on top of the weights beside it.*train\.init_from"):
        opened(folder)
    take_weights(folder)
    with pytest.raises(UserError, match=r"It is an adapter: name it in train\.init_from"):
        opened(folder)


def test_pickled_weights_are_named_with_a_command_that_converts_them(folder, tmp_path):
    expected = kit.logprobs(plain.load(folder))
    torch.save(take_weights(folder), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"in pytorch_model\.bin") as caught:
        opened(folder)
    with contextlib.chdir(tmp_path):
        exec(shlex.split(str(caught.value).splitlines()[-1])[-1], {})
    torch.testing.assert_close(tiny_learner(tmp_path / "converted").forward(kit.DATA).flat, expected, atol=1e-4, rtol=0)


def tiny_learner(folder):
    return plain.learner(folder, "adapter=none")


@pytest.mark.parametrize("entry", ["other.safetensors", "other.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_trained_and_exported(folder, tmp_path, entry):
    weights = {key: 0.5 * x for key, x in published.tensors(folder).items()}
    save_file(weights, folder / "other.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "other.safetensors")}
    (folder / "other.safetensors.index.json").write_text(json.dumps(index))
    edit_config(folder, transformers_weights=entry)
    torch.testing.assert_close(tiny_learner(folder).forward(kit.DATA).flat, kit.logprobs(plain.load(folder)))
    run = kit.train(folder, tmp_path / "checkpoint-1")
    export(run.checkpoint, tmp_path / "out", merge=True)
    kit.assert_live(kit.load(tmp_path / "out"), run)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("config.json", "[]", "JSON object"),
        ("config.json", '{"transformers_weights": "../model.safetensors"}', "inside that folder"),
        ("config.json", '{"configuration_files": ["config.4.0.0.json"]}', "other configs"),
        (hub.INDEX, '{"weight_map": []}', "is damaged"),
    ],
)
def test_files_that_point_elsewhere_are_checked(folder, name, text, words):
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=words):
        opened(folder)


def test_weights_that_the_config_has_no_place_for_are_refused(tmp_path):
    folder = tiny.save_model("llama", tmp_path, attention_bias=True)
    edit_config(folder, attention_bias=False)
    with pytest.raises(UserError, match=r"8 weights .* model\.layers\.0\.self_attn\.k_proj\.bias"):
        opened(folder)
    edit_config(folder, attention_bias=True, num_hidden_layers=1)
    with pytest.raises(UserError, match="only the first layers") as caught:
        opened(folder)
    scorer, _ = opened(folder, str(caught.value).split()[-1].rstrip("."))
    assert len(scorer.runner.blocks) == 1


def test_a_run_that_began_on_such_weights_goes_on(folder, tmp_path, capsys):
    edit_config(folder, num_hidden_layers=1)
    data = f"data.path={kit.write_chats(tmp_path / 'chats.jsonl', 4)}"
    job = [f"model.path={folder}", data, f"run.dir={tmp_path / 'run'}"]
    with mock.patch.object(BaseWeights, "refuse_unused"):  # as in version 0.1.0
        kit.run_command(trainer.cli.train, tmp_path, *job)
    kit.run_command(trainer.cli.train, tmp_path, *job, "train.epochs=2", "train.extend=true")
    assert kit.read_json(tmp_path / "run/finished.json")["step"] == 2
    assert kit.evaluate(capsys, tmp_path, tmp_path / "run", data)["eval_loss"] > 0


def test_a_dropout_that_is_no_probability_is_refused(folder):
    with pytest.raises(UserError, match="attention_dropout=2"):
        opened(folder, "model.overrides.attention_dropout=2")


def test_buffers_that_old_versions_saved_are_no_weights(folder):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4), "v_head.weight": torch.ones(1, 32)}
    weights = take_weights(folder)
    save_file(weights | stale, folder / "model.safetensors")
    assert opened(folder)[1].keys.keys() == weights.keys()
