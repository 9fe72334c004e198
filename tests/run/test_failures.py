"""A run or a score that is not finite ends in an error that names the real cause."""

import pytest
import torch

import trainer.cli.train
from tests import plain, tiny
from tests.export import kit
from trainer.checkpoint.state import save_state
from trainer.checkpoint.store import Checkpoint, open_checkpoint
from trainer.errors import UserError
from trainer.export.write import export


@pytest.fixture
def train(tmp_path):
    def train(model, *overrides):
        data = kit.write_chats(tmp_path / "chats.jsonl", 4)
        settings = [f"model.path={model}", f"data.path={data}", f"run.dir={tmp_path / 'run'}", "train.batch_size=2"]
        with pytest.raises(UserError) as failure:
            kit.run_command(trainer.cli.train, tmp_path, *settings, *overrides)
        assert not (tmp_path / "run/final").exists() and not (tmp_path / "run/finished.json").exists()
        return str(failure.value)

    return train


def with_nan(base, folder, name, row):
    model = plain.load(base)
    model.get_parameter(name).data[row, 0] = torch.nan
    return tiny.save(model, folder)


@pytest.mark.parametrize(
    ("overrides", "what"),
    [
        ([], "Nothing was trained: all 2 steps were skipped"),
        (["train.epochs=2"], "not finite in 3 steps in a row"),
        (["data.eval_fraction=0.25", "eval.patience=1", "eval.every_steps=1"], "The evaluation loss is not finite"),
    ],
)
def test_nan_in_the_base_is_named(train, tiny_model, tmp_path, overrides, what):
    name = "model.layers.1.mlp.up_proj.weight"
    message = train(with_nan(tiny_model("llama"), tmp_path / "base", name, 5), *overrides)
    assert what in message and name in message and "optim.lr" not in message


def test_a_checkpoint_of_skipped_steps_is_not_exported(train, tiny_model, tmp_path):
    train(with_nan(tiny_model("llama"), tmp_path / "base", "lm_head.weight", 5), "checkpoint.every_steps=1")
    with pytest.raises(UserError, match="is untrained"):
        export(open_checkpoint(tmp_path / "run"), tmp_path / "out")


def test_a_full_fine_tune_survives_nan_in_an_unused_embedding(tiny_model, tmp_path):
    base = with_nan(tiny_model("llama"), tmp_path / "base", "model.embed_tokens.weight", 270)
    job = [f"model.path={base}", f"data.path={kit.write_chats(tmp_path / 'chats.jsonl', 4)}", "adapter=none"]
    kit.run_command(trainer.cli.train, tmp_path, *job, f"run.dir={tmp_path / 'run'}")
    assert all(weight.isfinite().all() for weight in plain.load(tmp_path / "run/final").parameters())


def test_eval_fails_and_names_the_embedding_row(tiny_model, tmp_path, capsys):
    base = with_nan(tiny_model("llama"), tmp_path / "base", "model.embed_tokens.weight", 256)
    with pytest.raises(UserError, match=r"loss is not finite.*row 256 of model\.embed_tokens\.weight"):
        kit.evaluate(capsys, tmp_path, base, f"data.path={kit.write_chats(tmp_path / 'chats.jsonl')}")


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("rate", ["1e30", "1e38"])
def test_a_diverged_run_blames_the_rate(train, tiny_model, tmp_path, rate, steps):
    """An unused embedding row is not the cause."""
    base = with_nan(tiny_model("llama"), tmp_path / "base", "model.embed_tokens.weight", 270)
    message = train(base, f"optim.lr={rate}", f"train.max_steps={steps}")
    assert "is not exported" in message and "lower optim.lr" in message


def test_a_diverged_full_fine_tune(train, tiny_model):
    overrides = ["adapter=none", "optim=sgd", "optim.lr=1e38", "optim.max_grad_norm=null", "train.max_steps=1"]
    assert "lower optim.lr" in train(tiny_model("llama"), *overrides)


@pytest.mark.parametrize(("adapter", "merge"), [("lora", False), ("lora", True), ("none", False)])
def test_weights_that_are_not_finite_are_neither_exported_nor_trained_on(train, tiny_model, tmp_path, adapter, merge):
    learner = plain.learner(tiny_model("llama"), f"adapter={adapter}")
    name, piece = list(learner.engine.masters().items())[-1]
    piece.values[3] = torch.inf
    save_state(learner, tmp_path / "state")
    with pytest.raises(UserError, match="not finite"):
        export(Checkpoint(tmp_path / "state"), tmp_path / "out", merge)
    assert not (tmp_path / "out").exists()
    message = train(tiny_model("llama"), f"train.init_from={tmp_path / 'state'}")
    assert f"state holds NaN or infinite values, in {name}" in message
