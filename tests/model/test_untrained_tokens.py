"""Tokens that the base never learned, and rows that are trained beside LoRA."""

import json
import math

import pytest
import torch
import transformers

from tests import plain, tiny
from tests.data.helpers import jsonl
from tests.export import kit
from trainer.checkpoint.state import save_state
from trainer.checkpoint.store import Checkpoint
from trainer.config import load_config
from trainer.data import load_corpus
from trainer.errors import UserError
from trainer.export.write import export
from trainer.learner.learner import Learner
from trainer.model.embeddings import settle_embeddings
from trainer.training.task import datum_of

START, END, THINK, UNTHINK = 256, 257, 259, 260
CHAT = [{"role": "user", "content": "Jar?"}, {"role": "assistant", "reasoning_content": "Look.", "content": "Full."}]


def save(name, folder, change, **shape):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny.config(name, **shape))
    change(model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data)
    model.save_pretrained(folder)
    tiny.tokenizer("qwen3").save_pretrained(folder)
    return folder


def settled(folder, tmp_path, *overrides):
    """A config as a new run settles it, and the run's samples."""
    (tmp_path / "chats.jsonl").write_text(jsonl([{"messages": CHAT}]))
    own = [f"model.path={folder}", f"data.path={tmp_path}/chats.jsonl", f"cache.dir={tmp_path}", "precision=fp32"]
    corpus = load_corpus(config := load_config([*own, *overrides]))
    settle_embeddings(config, folder, corpus.serving.stop_token_ids, corpus.train)
    return config, [datum_of(sample) for sample in corpus.train[0].samples]


def all_alike(embeddings, head):
    embeddings[START:], head[START:] = embeddings[-1].clone(), head[-1].clone()


def all_zero(embeddings, head):
    embeddings[START:] = 0


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_untrained_special_tokens_in_targets_are_learned(name, tmp_path):
    config, data = settled(save(name, tmp_path / "base", all_alike), tmp_path)
    assert (config.adapter.token_ids, config.adapter.embeddings) == ([END, THINK, UNTHINK], "auto")
    learner = Learner(config)
    for _ in range(60):
        output = learner.forward_backward(data)
        learner.optim_step(1e-2)
    for token in (END, THINK, UNTHINK):  # a frozen row shares its probability with 12 others
        assert output.logprobs[0][data[0].targets.tolist().index(token, 12)].exp() > 0.5


def test_learned_tokens_are_left_alone(tiny_model, tmp_path):
    adapter = settled(tiny_model("llama"), tmp_path)[0].adapter
    assert adapter.token_ids == adapter.reset_ids == []


@pytest.fixture(scope="module")
def zeroed(tmp_path_factory):
    """Deep enough for the gradient at a zero row to overflow."""
    return save("mistral", tmp_path_factory.mktemp("zeroed"), all_zero, num_hidden_layers=12)


@pytest.mark.parametrize("adapter", ["adapter=lora", "adapter.embeddings=all", "adapter=none"])
def test_zero_embeddings_train_and_export(zeroed, tmp_path, adapter):
    config, data = settled(zeroed, tmp_path, adapter)
    assert config.adapter.reset_ids == [START, END, THINK, UNTHINK]
    learner, losses = Learner(config), []
    for _ in range(3):
        losses.append(learner.forward_backward(data).metrics["loss:mean"])
        assert math.isfinite(learner.optim_step(1e-3)["grad_norm:mean"])
    assert losses[-1] < losses[0]
    save_state(learner, tmp_path / "checkpoint-3")
    export(Checkpoint(tmp_path / "checkpoint-3"), tmp_path / "out")
    loaded = (kit.load if adapter == "adapter=none" else kit.load_adapter)(tmp_path / "out")
    exported = plain.logprobs(loaded, data)[0][data[0].weights != 0]
    torch.testing.assert_close(exported, learner.forward(data).flat, atol=1e-3, rtol=0)


def test_a_frozen_zero_embedding_is_refused_with_advice_that_works(zeroed, tmp_path):
    with pytest.raises(UserError, match=r"tokens \[256\] are frozen") as caught:
        settled(zeroed, tmp_path, "adapter.embeddings=none")
    config, data = settled(zeroed, tmp_path, "adapter.embeddings=none", str(caught.value).split("'")[1])
    learner = Learner(config)
    learner.forward_backward(data)
    assert math.isfinite(learner.optim_step()["grad_norm:mean"])


def with_head_bias(folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("phi", **tiny.SHAPE)
    return tiny.save(transformers.AutoModelForCausalLM.from_config(config), folder)


@pytest.mark.parametrize("name", ["gpt2", "mamba", "phi"])
def test_an_unpacked_model_trains_and_exports_single_rows(name, tiny_model, tmp_path):
    folder, ids = with_head_bias(tmp_path / "base") if name == "phi" else tiny_model(name), [200, 0, 1]
    learner = plain.learner(folder, f"adapter.token_ids={json.dumps(ids)}")
    weights = plain.weights(learner)
    assert all(len(x) == len(ids) for key, x in weights.items() if "lora_" not in key)
    plain.assert_exact(learner, plain.Plain(folder, weights, token_ids=ids), plain.forest()[4:7])

    run = kit.train(folder, tmp_path / "checkpoint-1", f"adapter.token_ids={json.dumps(ids)}")
    export(run.checkpoint, tmp_path / "adapter")
    kit.assert_live(kit.load_adapter(tmp_path / "adapter"), run)
    export(run.checkpoint, tmp_path / "merged", merge=True)
    kit.assert_live(kit.load(tmp_path / "merged"), run)
