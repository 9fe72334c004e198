"""`trainer eval` gives the plain model's loss, and the one that the run itself logged."""

import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import trainer.cli.train
from tests import tiny
from tests.data.helpers import chat, jsonl
from tests.export import kit
from trainer.checkpoint.store import find_checkpoint
from trainer.errors import UserError
from trainer.export.write import export


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    kit.write_chats(folder / "train.jsonl", 8)
    kit.write_chats(folder / "held.jsonl", 3)
    (folder / "own.jinja").write_text(tiny.template("qwen2_5"))
    return folder


@pytest.fixture
def score(capsys, folder):
    return lambda *arguments: kit.evaluate(capsys, folder, *arguments)


def train(base, folder, name, *overrides):
    """A real run, and its last evaluation."""
    data = [f"data.path={folder / 'train.jsonl'}", f"data.eval_path={folder / 'held.jsonl'}"]
    settings = [f"model.path={base}", f"run.dir={folder / name}", "train.batch_size=4", "optim.lr=1e-2"]
    kit.run_command(trainer.cli.train, folder, *data, *settings, *overrides)
    history = kit.read_json(folder / name / "trainer_state.json")["log_history"]
    first, last = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert abs(last - first) > 1e-2
    return folder / name, first, last


@torch.no_grad()
def plain_loss(model, path):
    tokenizer, losses = tiny.tokenizer(), []
    for line in path.read_text().splitlines():
        question, answer = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, enable_thinking=False).input_ids
        target = tokenizer.encode(answer["content"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="none"))
    return torch.cat(losses)


def test_a_model_is_scored_on_all_of_the_data(base, folder, tmp_path):
    """As a user runs it: the metrics alone are on the standard output."""
    overrides = [f"data.path={folder / 'train.jsonl'}", f"cache.dir={folder}", "precision=fp32", "adapter=none"]
    command = [sys.executable, "-m", "trainer", "eval", base("published_qwen"), *overrides]
    metrics = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=tmp_path).stdout)
    expected = plain_loss(kit.load(base("published_qwen")), folder / "train.jsonl")
    assert metrics["eval_loss"] == pytest.approx(expected.mean().item(), rel=1e-5)
    assert metrics["eval_ppl"] == pytest.approx(math.exp(metrics["eval_loss"]))
    assert (metrics["records"], metrics["targets"]) == (8, len(expected))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("published_qwen", ["adapter.rank=2", "adapter.targets=[q_proj,in_proj_z]", "adapter.token_ids=[257]"]),
        ("published_gemma", ["adapter.embeddings=all", "data.chat_template={folder}/own.jinja"]),
        ("llama", ["data.renderer=role_colon"]),
        ("qwen3", ["data.thinking=on", "data.train_on=all"]),
        ("llama_tied", ["adapter=none"]),
    ],
)
def test_every_spelling_gives_the_runs_own_last_loss(base, folder, score, name, overrides):
    run, _, last = train(base(name), folder, name, *(each.format(folder=folder) for each in overrides))
    export(find_checkpoint(run), run / "merged", merge=True)
    held = f"data.path={folder / 'held.jsonl'}"
    spellings = [[run], [f"model.path={run}/checkpoint-2", held], [run / "final", held], [run / "merged", held]]
    if name == "published_qwen":
        spellings += [[f"model.path={base(name)}", f"train.init_from={run}/final/text_only", held]]
    for arguments in spellings:
        assert score(*arguments)["eval_loss"] == pytest.approx(last, rel=1e-5), arguments
    if name == "qwen3":  # an override counts even where it equals the default
        assert score(run, "data.train_on=assistant")["targets"] < score(run)["targets"]
        for checkpoint in run.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        assert score(run, held)["eval_loss"] == pytest.approx(last, rel=1e-5)


def test_an_adapter_that_peft_made(base, folder, score, tmp_path):
    config = peft.LoraConfig(r=4, lora_alpha=3, use_rslora=True, init_lora_weights=False, layers_to_transform=[1])
    model = peft.get_peft_model(kit.load(base("llama")), config)
    model.save_pretrained(tmp_path / "adapter")
    held = f"data.eval_path={folder / 'held.jsonl'}"
    expected = plain_loss(model, folder / "held.jsonl").mean().item()
    assert score(tmp_path / "adapter", held)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert score(base("llama"), held)["eval_loss"] != pytest.approx(expected, rel=1e-3)


def test_preferences_are_scored_against_the_base(base, folder, score, tmp_path):
    pairs = [{"prompt": f"Count to {i}.", "chosen": "Gladly. " * i, "rejected": "No."} for i in range(1, 5)]
    (tmp_path / "pairs.jsonl").write_text(jsonl(pairs))
    data = [f"data.{key}={tmp_path / 'pairs.jsonl'}" for key in ("path", "eval_path")]
    run, _, last = train(base("llama"), folder, "dpo", "objective=dpo", *data)
    metrics = score(run)
    assert metrics["eval_loss"] == pytest.approx(last, rel=1e-4)
    assert metrics["eval_rewards/accuracies"] == 1
    with pytest.raises(UserError, match="Give a run or an adapter"):
        score(base("llama"), "objective=dpo", data[0])


def test_a_base_that_never_learned_to_stop_does_so_after_export(base, folder, tmp_path):
    model = kit.load(base("llama"))
    model.lm_head.weight.data[256:] = 0
    model.generation_config.eos_token_id = model.config.eos_token_id = 258
    tiny.save(model, tmp_path / "base")
    (tmp_path / "data.jsonl").write_text(jsonl([chat("Hello!", "Hi")]))
    data = [f"data.{key}={tmp_path / 'data.jsonl'}" for key in ("path", "eval_path")]
    run, *_ = train(tmp_path / "base", folder, "stops", *data, "train.epochs=25")
    generation = transformers.GenerationConfig.from_pretrained(run / "final", max_new_tokens=20)
    assert generation.eos_token_id == [257, 258]
    assert "It needs the merged export" in (run / "final/README.md").read_text()
    assert kit.run_card(run / "final") == "Hi<|im_end|>"


def test_what_cannot_be_scored_says_what_to_type(trained, folder, score, tmp_path):
    run, held = trained("llama"), f"data.path={folder / 'held.jsonl'}"
    export(run.checkpoint, adapter := tmp_path / "adapter")
    with pytest.raises(UserError, match=r"leave train\.init_from out"):
        score(adapter, f"train.init_from={adapter}", held)
    with pytest.raises(UserError, match=r"Give it as model\.path"):
        score(f"train.init_from={run.base}", held)
    with pytest.raises(UserError, match=r"data\.path is not set"):
        score(adapter)
    settings = kit.read_json(adapter / "adapter_config.json")
    for change, advice in [({"base_model_name_or_path": "/gone"}, "model.path=BASE"), ({"use_dora": True}, "Merge")]:
        shutil.copytree(adapter, changed := tmp_path / advice[:5])
        (changed / "adapter_config.json").write_text(json.dumps(settings | change))
        with pytest.raises(UserError, match=advice):
            score(changed, held)
    (adapter / "adapter_config.json").write_text("{,}")
    (adapter / "export.json").unlink()  # as with another trainer's adapter
    with pytest.raises(UserError, match=r"adapter_config\.json is not JSON.*line 1"):
        score(adapter, held)


def test_an_override_that_the_runs_sources_would_ignore_is_refused(base, folder, score):
    run, *_ = train(base("llama"), folder, "limited", f"data.path=[{{path:{folder / 'train.jsonl'},limit:8}}]")
    with pytest.raises(UserError, match="limit=5 has no effect"):
        score(run, "data.limit=5")
