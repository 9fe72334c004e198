"""`model.overrides`, and configs that Transformers rejects."""

import json
import shutil

import pytest
import torch
import transformers

from tests import plain, published, tiny
from tests.export import kit
from trainer.config import load_config
from trainer.data import load_corpus
from trainer.errors import UserError
from trainer.export.write import export
from trainer.planner.report import plan
from trainer.resources.model_config import context_length, read_model_config

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
TYPED = ["model.overrides.rope_parameters.rope_type=yarn", "model.overrides.rope_parameters.factor=4"]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return tiny.save_model("qwen3", tmp_path_factory.mktemp("short"), max_position_embeddings=32, rope_parameters=rope)


def edited(folder, to, **changes):
    """A copy whose config.json was changed by hand. `...` removes a key."""
    shutil.copytree(folder, to)
    values = kit.read_json(to / "config.json") | changes
    (to / "config.json").write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))
    return to


@pytest.mark.parametrize(
    "typed",
    [
        TYPED,
        ["+model.overrides.rope_scaling.type=yarn", "++model.overrides.rope_scaling.factor=4"],
        ["model.overrides.rope_scaling={rope_type:yarn,factor:4}"],
        ["model.overrides={rope_parameters:{rope_type:yarn,factor:4}}"],
        [f"model.overrides='{json.dumps({'rope_scaling': YARN})}'"],
    ],
)
def test_every_spelling_keeps_the_base_frequency(short, tmp_path, typed):
    old = edited(short, tmp_path / "old", rope_parameters=..., rope_theta=500.0, rope_scaling=None)
    for folder in (short, old):
        config = read_model_config(folder, load_config(typed).model.overrides)
        assert config.rope_parameters == YARN | {"rope_theta": 500.0}
        assert context_length(config) == 128


def test_overrides_reach_the_text_decoder_of_a_multimodal_model(tmp_path):
    qwen, gemma = published.save_qwen3_5(tmp_path / "qwen"), published.save_gemma3(tmp_path / "gemma")
    before = read_model_config(qwen).text_config.rope_parameters
    for overrides in ({"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}):
        assert read_model_config(qwen, overrides).text_config.rope_parameters == before | YARN
    before = read_model_config(gemma).text_config.rope_parameters
    after = read_model_config(gemma, {"rope_scaling": YARN}).text_config.rope_parameters
    assert after == before | {"full_attention": before["full_attention"] | YARN}


def test_overrides_reach_the_gradient_and_the_exports(short, tmp_path):
    by_hand = edited(short, tmp_path / "by_hand", rope_parameters=YARN | {"rope_theta": 500.0})
    learner = plain.learner(short, *TYPED)
    plain.assert_exact(learner, plain.Plain(by_hand, plain.weights(learner)), plain.forest())

    run = kit.train(short, tmp_path / "checkpoint-1", *TYPED)
    export(run.checkpoint, tmp_path / "merged", merge=True)
    kit.assert_live(kit.load(tmp_path / "merged"), run)
    export(run.checkpoint, tmp_path / "adapter")
    ((_, code),) = kit.card_blocks(tmp_path / "adapter", "python")
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / "adapter")
        exec(code.partition("tokenizer =")[0], names)
    kit.assert_live(names["model"], run)
    assert '--hf-overrides \'{"rope_parameters": {' in kit.card_blocks(tmp_path / "adapter", "sh")[0][1]


def test_yarn_lengthens_the_context_of_the_data_and_the_plan(short, tmp_path):
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "The tide rose and fell. " * 4}))
    by_hand = edited(short, tmp_path / "by_hand", rope_scaling=YARN)
    for folder, typed, context, pieces in [(short, [], 32, 4), (short, TYPED, 128, 1), (by_hand, [], 128, 1)]:
        config = load_config(
            [f"model.path={folder}", f"data.path={tmp_path}/text.jsonl", f"cache.dir={tmp_path}", *typed]
        )
        summary = load_corpus(config).summary
        assert (summary["model_context"], summary["records"]) == (context, pieces)
    assert plan(load_config([f"model.path={short}", *TYPED]), short, None)["model_context"] == 128


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"rms_norm_esp": 0.1}, "rms_norm_esp .* Did you mean 'rms_norm_eps'"),
        ({"rope_parameters": {"rope_type": "yarn", "factr": 4}}, "factr .* Did you mean 'factor'"),
        ({"rope_parameters": {"rope_type": "yran", "factor": 4}}, "Choices: .*yarn"),
        ({"rope_parameters": {"factor": 4}}, "does nothing without scaling"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "Transformers rejects .*factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 0}}, "at least 1"),
        ({"hidden_size": "wide"}, "Transformers rejects .*hidden_size"),
        ({"model_type": "llama"}, "cannot be changed"),
    ],
)
def test_a_mistaken_override_is_named(short, overrides, words):
    with pytest.raises(UserError, match=words):
        read_model_config(short, overrides)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": "wide"},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 3},
        {"hidden_act": "smooth"},
        {"dtype": "float17"},
        {"pad_token_id": 9999},
        {"layer_types": ["full_attention"]},
        {"model_type": ["qwen3"]},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"rope_parameters": {"rope_type": "unheard_of"}},
        {"rope_parameters": {"rope_type": "linear", "factor": "two"}},
    ],
    ids=str,
)
def test_a_config_that_transformers_rejects_is_refused(short, tmp_path, changes):
    folder = edited(short, tmp_path / "model", **changes)
    with pytest.raises(Exception):  # noqa: B017
        transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 2]]))
    config = load_config([f"model.path={folder}", f"data.path={kit.write_chats(tmp_path / 'chats.jsonl')}"])
    config.cache.dir = str(tmp_path)
    with pytest.raises(UserError, match=r"config\.json"):
        plan(config, folder, None)
    with pytest.raises(UserError, match=r"config\.json"):
        load_corpus(config)
        plain.learner(folder)
