"""The files beside the weights, the model card, and how the folder comes to be."""

import json
import os
import resource
import shlex
import shutil
import signal
from dataclasses import replace

import pytest
import transformers
from huggingface_hub import ModelCard

from tests import published, tiny
from tests.export import kit
from trainer.checkpoint.store import Checkpoint
from trainer.cli import export as command
from trainer.data import Serving
from trainer.errors import UserError
from trainer.export.write import export
from trainer.utils.files import draft_of


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def commands(folder):
    return [shlex.split(code.replace("\\\n", "")) for _, code in kit.card_blocks(folder, "sh")]


@pytest.fixture
def checkpoint(trained):
    """Opened anew, so that a test may change its settings."""
    return Checkpoint(trained("llama").checkpoint.path)


@pytest.mark.parametrize("merge", [False, True])
def test_the_trained_template_and_stop_tokens_replace_the_bases(base, merge, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base")
    tokenizer = kit.read_json(folder / "tokenizer_config.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": "old"}))
    (folder / "generation_config.json").write_text('{"eos_token_id": 258, "do_sample": true, "temperature": 0.6}')
    (folder / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tool_use.jinja", "chat_template.json", "LICENSE", "private.txt"):
        (folder / name).write_text("old")
    serving = Serving(tiny.template("qwen2_5"), [257], ["\n\nUser:"], None)
    export(kit.train(folder, tmp_path / "checkpoint", serving=serving).checkpoint, out := tmp_path / "out", merge)

    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == serving.template
    assert kit.read_json(out / "tokenizer_config.json")["chat_template"] == serving.template
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert (generation.eos_token_id, generation.stop_strings) == ([257, 258], ["\n\nUser:"])
    assert generation.temperature == 0.6
    assert [name for name, content in files(out).items() if content == b"old"] == ["LICENSE"]
    assert (out / "config.json").exists() == merge
    assert '`"stop": ["\\n\\nUser:"]`' in (out / "README.md").read_text()


def test_with_no_serving_settings_the_bases_are_kept(base, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base", ignore=shutil.ignore_patterns("generation_config.json"))
    export(kit.train(folder, tmp_path / "checkpoint", serving=None).checkpoint, out := tmp_path / "out")
    assert (out / "chat_template.jinja").read_bytes() == (folder / "chat_template.jinja").read_bytes()
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == 257


@pytest.mark.parametrize(("rank", "allowed"), [(1, 1), (3, 8), (16, 16), (300, 320), (512, 512)])
def test_the_card_serves_an_adapter_with_a_rank_that_vllm_accepts(checkpoint, rank, allowed, tmp_path):
    checkpoint.config.adapter.rank = rank
    export(checkpoint, tmp_path)
    options = f"--enable-lora --lora-modules tuned=. --max-lora-rank {allowed} --chat-template ./chat_template.jinja"
    options += """ --generation-config . --default-chat-template-kwargs '{"enable_thinking": true}'"""
    assert commands(tmp_path) == [["vllm", "serve", checkpoint.base.folder, *shlex.split(options)]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.template("qwen3"), ['{"enable_thinking": false}']),
        (tiny.template("qwen3").replace("enable_thinking", "thinking"), ['{"thinking": false}']),
    ],
    ids=["enable_thinking", "thinking"],
)
def test_the_card_uses_the_templates_own_thinking_switch(checkpoint, template, expected, tmp_path):
    checkpoint.serving = Serving(template, [257], [], False)
    export(checkpoint, tmp_path, merge=True)
    serve = ["vllm", "serve", ".", "--served-model-name", "tuned", "--default-chat-template-kwargs"]
    assert commands(tmp_path) == [serve + expected]


@pytest.mark.parametrize("option", ["adapter.embeddings=all", "adapter.token_ids=[200,0,1]", "adapter.rank=513"])
def test_the_card_merges_what_vllm_cannot_load(trained, option, tmp_path, monkeypatch):
    export(trained("llama", option).checkpoint, tmp_path)
    merge, serve = commands(tmp_path)
    monkeypatch.chdir(tmp_path)
    command.main(merge[2:])
    assert "--enable-lora" not in serve
    kit.assert_live(kit.load(serve[2]), trained("llama", option))


def test_the_cards_python_runs_and_an_adapter_answers_as_its_merge_does(trained, tmp_path):
    export(trained("published_qwen").checkpoint, tmp_path / "adapter")
    export(trained("published_qwen").checkpoint, tmp_path / "merged", merge=True)
    assert kit.run_card(tmp_path / "adapter") == kit.run_card(tmp_path / "merged") != ""


def test_a_hub_model_is_named_by_its_id_and_commit(checkpoint, tmp_path):
    checkpoint.base = replace(checkpoint.base, repo="org/model", commit="c0ffee")
    export(checkpoint, tmp_path)
    settings = kit.read_json(tmp_path / "adapter_config.json")
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("org/model", "c0ffee")
    assert commands(tmp_path)[0][:5] == ["vllm", "serve", "org/model", "--revision", "c0ffee"]
    assert ModelCard.load(tmp_path / "README.md").data.base_model == "org/model"
    assert not any(checkpoint.base.folder.encode() in content for content in files(tmp_path).values())


def test_a_relative_base_is_named_by_its_absolute_path(base, tmp_path, monkeypatch):
    monkeypatch.chdir(base("llama").parent)
    run = kit.train(base("llama").name, tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path)
    export(run.checkpoint, "out")
    assert kit.read_json(tmp_path / "out/adapter_config.json")["base_model_name_or_path"] == str(base("llama"))


def test_a_moved_base_is_found_and_odd_names_stay_text(checkpoint, tmp_path):
    moved = shutil.copytree(checkpoint.base.folder, tmp_path / "it's $HOME ``` <b>")
    checkpoint.config.run.name, checkpoint.config.data.path = "a=b, $(c)", "/private/x|<i>\n.jsonl"
    export(checkpoint, out := tmp_path / "out [1]", base_folder=moved)
    assert commands(out)[0][2:6] == [str(moved), "--enable-lora", "--lora-modules", "a-b-c=."]
    assert "| Data | `x\\|<i>\\n` |" in (out / "README.md").read_text()
    assert kit.run_card(out)


def test_the_command_takes_a_run_and_refuses_another_base(trained, base, tmp_path, capsys):
    run = trained("llama")
    command.main([str(run.checkpoint.path.parent), str(tmp_path / "a/b"), "--merge"])
    assert "merged model of step 1" in capsys.readouterr().out
    kit.assert_live(kit.load(tmp_path / "a/b"), run)
    with pytest.raises(UserError, match="not the one that was trained on"):
        command.main([str(run.checkpoint.path), str(tmp_path / "c"), "--base", str(base("llama_tied"))])
    assert os.listdir(tmp_path) == ["a"]


def test_nothing_is_overwritten(checkpoint, trained, tmp_path, monkeypatch):
    export(checkpoint, out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before = files(tmp_path), files(trained("llama").base)
    export(checkpoint, out)  # the same export is there already
    other = trained("llama", "adapter.embeddings=all").checkpoint
    for source, place, merge in [
        (checkpoint, out, True),
        (other, out, False),
        (checkpoint, out / "notes.txt", False),
        (checkpoint, trained("llama").base, True),
    ]:
        with pytest.raises(UserError, match="holds something else"):
            export(source, place, merge)
    assert (files(tmp_path), files(trained("llama").base)) == before

    (out / "adapter_model.safetensors").unlink()
    with pytest.raises(UserError, match="holds something else"):
        export(checkpoint, out)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UserError, match="Give a new folder in it"):
        export(checkpoint, ".")


@pytest.mark.parametrize("merge", [False, True])
def test_a_failed_write_leaves_nothing_and_can_be_run_again(trained, merge, tmp_path):
    run, limits = trained("llama", "adapter.embeddings=all"), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with pytest.raises(UserError, match=r"Cannot write the export.*too large.*The checkpoint is whole"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
            export(run.checkpoint, tmp_path / "out", merge)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
    assert not os.listdir(tmp_path)

    draft_of(tmp_path / "out").mkdir()  # as a killed export leaves it
    export(run.checkpoint, tmp_path / "out", merge)
    assert os.listdir(tmp_path) == ["out"]
    assert published.tensors(tmp_path / "out")


def test_a_damaged_checkpoint_is_not_exported(trained, tmp_path):
    copy = shutil.copytree(trained("llama", "adapter=none").checkpoint.path, tmp_path / "checkpoint-1")
    (stored,) = copy.glob("*.distcp")
    stored.write_bytes(stored.read_bytes()[:-3000] + bytes(3000))
    with pytest.raises(UserError, match="damaged"):
        export(Checkpoint(copy), tmp_path / "out")
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_others_can_read_an_export_as_they_can_any_new_file(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "out")
    (tmp_path / "file").touch()
    assert {path.stat().st_mode for path in (tmp_path / "out").iterdir()} == {(tmp_path / "file").stat().st_mode}
