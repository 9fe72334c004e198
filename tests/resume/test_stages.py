"""What a stage inherits from the one before it, and what becomes of a run whose start or result has changed."""

import json
import math
import shutil

import peft
import pytest
import torch

import trainer.cli.train
from tests import plain, tiny
from tests.data.helpers import jsonl
from tests.export.kit import evaluate, read_json, run_command
from tests.resume import kit
from trainer.api import Learner
from trainer.checkpoint.store import find_checkpoint
from trainer.config import load_config
from trainer.data import load_corpus
from trainer.errors import UserError
from trainer.export.write import export
from trainer.training.inheritance import preview, read_heritage

TOKENS = "data.add_tokens=['<plan>','</plan>']"
FIRST = [TOKENS, "adapter.rank=3", "adapter.alpha=5", "adapter.targets=[q_proj,down_proj]", "adapter.dropout=0.1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    rows = [{"prompt": f"Plan {i}.", "completion": f"<plan>{i}</plan>Done."} for i in range(4)]
    (folder / "chats.jsonl").write_text(jsonl(rows))
    rows = [{"prompt": f"Plan {i}.", "chosen": f"<plan>{i}</plan>Yes.", "rejected": "No."} for i in range(4)]
    (folder / "pairs.jsonl").write_text(jsonl(rows))
    return folder


def train(folder, run, data, *overrides):
    paths = [f"data.path={folder / data}", f"data.eval_path={folder / data}", f"run.dir={run}"]
    run_command(trainer.cli.train, folder, *paths, "train.batch_size=2", "optim.lr=1e-2", "compile=off", *overrides)
    return [entry["eval_loss"] for entry in kit.history(run) if "eval_loss" in entry]


@pytest.fixture(scope="module")
def first(folder, tiny_model):
    """SFT under a template of its own, whose file is gone afterwards."""
    (template := folder / "own.jinja").write_text("Rules.\n" + tiny.template("qwen2_5"))
    settings = [f"model.path={tiny_model('llama')}", f"data.chat_template={template}", *FIRST]
    train(folder, folder / "sft", "chats.jsonl", *settings)
    template.unlink()
    return folder / "sft"


@pytest.fixture
def second(folder, first, tmp_path):
    """DPO from a copy of the first stage: its folder, its source, its last evaluation, and its command."""

    def second(part):
        source = shutil.copytree(first, tmp_path / "sft") / part

        def command(*more):
            dpo = ["objective=dpo", "objective.beta=0.3", f"train.init_from={source}"]
            return train(folder, tmp_path / "dpo", "pairs.jsonl", *dpo, *more)

        start, last = command()
        assert start == pytest.approx(math.log(2), abs=1e-6) and last < start - 0.01
        return tmp_path / "dpo", source, last, command

    return second


@pytest.mark.parametrize("part", [".", "final"])
def test_the_next_stage_needs_no_overrides(folder, first, tmp_path, part):
    start, _ = train(folder, tmp_path, "chats.jsonl", f"train.init_from={first / part}")
    assert start == pytest.approx(kit.history(first)[-1]["eval_loss"], rel=1e-6)
    ours, theirs = (find_checkpoint(run) for run in (tmp_path, first))
    assert (ours.shapes, ours.serving) == (theirs.shapes, theirs.serving)
    assert (ours.config.adapter.alpha, ours.config.adapter.dropout) == (5, 0.1)
    tokenizer = plain.transformers.AutoTokenizer.from_pretrained(tmp_path / "final")
    assert tokenizer.encode("<plan></plan>") == [261, 262]
    assert tokenizer.chat_template.startswith("Rules.")


def test_more_tokens_leave_the_inherited_ones_as_trained(folder, first, tmp_path):
    more = ["data.add_tokens=['<new>','</plan>']", "adapter.token_ids=[3]"]
    start, _ = train(folder, tmp_path, "chats.jsonl", f"train.init_from={first}", *more)
    assert start == pytest.approx(kit.history(first)[-1]["eval_loss"], rel=1e-6)
    config = find_checkpoint(tmp_path).config
    assert config.data.add_tokens == ["<plan>", "</plan>", "<new>"]
    assert {3, 261, 262, 263} <= set(config.adapter.token_ids)


def test_what_is_given_is_never_replaced(folder, first, tmp_path):
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/next.yaml").write_text("adapter:\n  rank: 16\n  dropout: 0.0\n")  # both are the defaults
    config = load_config(["+exp=next", f"train.init_from={first}", "data.renderer=role_colon"], str(tmp_path))
    config.cache.dir = str(folder)
    inherited = preview(config)
    assert (inherited.adapter.rank, inherited.adapter.dropout, inherited.adapter.alpha) == (16, 0, 5)
    assert (inherited.data.renderer, inherited.data.chat_template) == ("role_colon", None)
    with pytest.raises(UserError, match=r"add: adapter\.rank=3 adapter\.alpha=5"):
        Learner(config)


def test_a_full_fine_tune_passes_on_its_kind_and_renderer(folder, tiny_model, tmp_path):
    settings = [f"model.path={tiny_model('llama')}", "adapter=none", "data.renderer=role_colon"]
    train(folder, tmp_path, "chats.jsonl", *settings)
    config = preview(load_config([f"train.init_from={tmp_path}"]))
    assert (config.adapter.name, config.optim.lr, config.data.renderer) == ("none", 1e-5, "role_colon")
    assert preview(load_config([f"model.path={tmp_path / 'final'}"])).data.renderer == "role_colon"


def test_another_trainers_tokenizer_follows_its_adapter(folder, tiny_model, tmp_path):
    options = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[261, 262])
    peft.get_peft_model(plain.load(tiny_model("llama")), options).save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer("qwen2_5")
    tokenizer.add_tokens(["</plan>", "<plan>"])
    tokenizer.save_pretrained(tmp_path)
    config = load_config([f"train.init_from={tmp_path}", f"data.path={folder / 'chats.jsonl'}", f"cache.dir={folder}"])
    chat = [{"role": "user", "content": "Plan 0."}, {"role": "assistant", "content": "<plan>0</plan>Done."}]
    (sample,) = load_corpus(preview(config)).train[0].samples
    assert sample.tokens.tolist() == tokenizer.apply_chat_template(chat).input_ids[:-1]


@pytest.mark.parametrize("part", [".", "final"])
def test_dpo_is_scored_against_its_start_wherever_it_goes(second, folder, capsys, tmp_path, part):
    run, source, last, _ = second(part)
    pairs = ["objective=dpo", f"data.path={folder / 'pairs.jsonl'}"]

    def assert_last(*arguments):
        assert evaluate(capsys, folder, *arguments)["eval_loss"] == pytest.approx(last, rel=1e-5)

    (tmp_path / "sft").rename(tmp_path / "away")
    assert_last(run)
    assert_last(shutil.move(run / "final", tmp_path / "shipped"), *pairs)
    (tmp_path / "shipped/export.json").unlink()
    assert_last(tmp_path / "shipped", *pairs, "objective.beta=0.3")
    shutil.rmtree(run / "reference-model")
    with pytest.raises(UserError, match="Put either back"):
        evaluate(capsys, folder, run)
    (tmp_path / "away").rename(tmp_path / "sft")
    assert source.exists()
    assert_last(run)


@pytest.mark.parametrize("part", [".", "final"])
def test_a_finished_run_notices_other_starting_weights(second, folder, tiny_model, tmp_path, part):
    run, _, last, command = second(part)
    (tmp_path / "sft").rename(tmp_path / "moved")
    assert command()[-1] == command(f"train.init_from={tmp_path / 'moved' / part}")[-1] == last
    train(folder, tmp_path / "sft", "chats.jsonl", f"model.path={tiny_model('llama')}", *FIRST)
    with pytest.raises(UserError, match="other starting weights"):
        command()
    assert (run / "finished.json").exists()


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "chat_template.jinja", "export.json"])
def test_a_cut_result_is_exported_again(second, folder, capsys, name):
    run, _, _, command = second(".")
    whole = (file := run / "final" / name).read_bytes()
    file.write_bytes(whole[:-9])
    with pytest.raises(UserError, match=f"is damaged: {name}"):
        evaluate(capsys, folder, run / "final", f"data.path={folder / 'chats.jsonl'}")
    command()
    assert (file.read_bytes(), (run / "final.damaged" / name).read_bytes()) == (whole, whole[:-9])

    shutil.rmtree(find_checkpoint(run).path)
    settings = read_json(run / "final/adapter_config.json") | {"base_model_name_or_path": "org/model"}
    (run / "final/adapter_config.json").write_text(json.dumps(settings))
    command()  # an edit for serving is no damage
    file.write_bytes(whole[:-9])
    with pytest.raises(UserError, match=f"is not whole: {name}"):
        command()


def test_dpo_is_extended_from_its_own_copy_of_the_start(second, tmp_path):
    run, _, _, command = second(".")
    longer = "train.epochs=2", "train.extend=true"
    twin = shutil.copytree(run, tmp_path / "twin")
    shutil.rmtree(twin / "reference-model")
    command(*longer, f"run.dir={twin}", f"train.init_from={tmp_path / 'sft/final'}")  # an export of the same weights
    shutil.rmtree(tmp_path / "sft")
    command(*longer)
    assert kit.history(run) == kit.history(twin) and kit.history(run)[-1]["step"] == 4
    with pytest.raises(UserError, match="is not a folder"):
        command(*longer, f"train.init_from={tmp_path / 'typo'}")


def test_edits_to_a_result_are_never_lost(second):
    run, _, _, command = second(".")
    (run / "final/README.md").write_text("Mine.")
    command()
    for number in (1, 2, 3):
        (run / "final/generation_config.json").write_text(json.dumps({"top_k": number}))
        command(*["train.epochs=2", "train.extend=true"] * (number == 3))
    kept = [run / name for name in ("final.damaged", "final.damaged-1", "snapshot-2")]
    assert [read_json(each / "generation_config.json")["top_k"] for each in kept] == [1, 2, 3]
    assert (kept[0] / "README.md").read_text() == "Mine."


def test_an_adapters_changed_scale_is_refused_until_its_checks_are_switched_off(first, folder, tmp_path):
    adapter = shutil.copytree(first / "final", tmp_path / "adapter")
    config = load_config([f"train.init_from={adapter}", f"cache.dir={folder}"])
    (path := adapter / "adapter_config.json").write_text(json.dumps(read_json(path) | {"lora_alpha": 7}))
    with pytest.raises(UserError, match=r"the scale or the tokens .* delete the line with `digest`"):
        read_heritage(config)
    lines = (adapter / "export.json").read_text().splitlines()
    (adapter / "export.json").write_text("\n".join(line for line in lines if "digest" not in line))
    assert read_heritage(config)["adapter"]["alpha"] == pytest.approx(7)


def test_overrides_follow_an_adapter_and_a_shortened_model(folder, tiny_model, tmp_path):
    rope = "model.overrides.rope_parameters"
    changes = [f"{rope}={{rope_type:yarn,factor:4}}", "model.overrides.num_hidden_layers=1"]
    losses = train(folder, tmp_path / "run", "chats.jsonl", f"model.path={tiny_model('qwen3')}", *changes)
    source = [f"train.init_from={tmp_path / 'run/final'}", f"cache.dir={folder}"]
    for given, expected in [
        ("factor=8", {"rope_type": "yarn", "factor": 8}),
        ("rope_theta=500", {"rope_type": "yarn", "factor": 4, "rope_theta": 500}),
        ("rope_type=default", {"rope_type": "default"}),
    ]:
        assert preview(load_config([*source, f"{rope}.{given}"])).model.overrides["rope_parameters"] == expected
    export(find_checkpoint(tmp_path / "run"), tmp_path / "merged", merge=True)
    start, _ = train(folder, tmp_path / "next", "chats.jsonl", f"model.path={tmp_path / 'merged'}")
    assert start == pytest.approx(losses[-1], rel=2e-3)
    (tmp_path / "run/final/export.json").unlink()
    with pytest.raises(UserError, match=r"base_config\.json"):
        read_heritage(load_config(source))


def test_a_stage_is_named_after_its_source():
    assert load_config(["train.init_from=outputs/sft/final", "objective=dpo"]).run_name == "sft-dpo"


@pytest.mark.parametrize("part", [".", "final"])
def test_the_api_inherits_too(first, folder, tmp_path, part):
    learner = Learner(load_config([f"train.init_from={first / part}", "precision=fp32", f"cache.dir={folder}"]))
    trained = {name: values for (_, name), values in kit.tensors(first, ["weights"]).items()}
    torch.testing.assert_close({k: v.flatten() for k, v in plain.weights(learner).items()}, trained, rtol=0, atol=0)
    learner.export(tmp_path / "adapter")
    learner.save_state(tmp_path / "state")
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "adapter" / name).read_bytes() == (first / "final" / name).read_bytes()
    assert find_checkpoint(tmp_path / "state").serving.template.startswith("Rules.")
