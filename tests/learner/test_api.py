import json
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from tests import plain
from trainer.api import Datum, Learner, UserError, load_config
from trainer.cli import main
from trainer.model.lora import LoraLinear
from trainer.model.projection import Projection


@pytest.fixture
def learner(tiny_model):
    return Learner(load_config([f"model.path={tiny_model('llama')}", "precision=fp32", "optim.lr=1e-2"]))


def step(learner, seed):
    learner.forward_backward(plain.forest(seed))
    return learner.optim_step()


def test_each_loss_and_its_gradient(tiny_model):
    learner = plain.learner(tiny_model("llama"), "packing.tokens=72")
    plain.assert_losses_exact(learner, plain.Plain(tiny_model("llama"), plain.weights(learner)))


def test_lists_in_and_metrics_out(learner, tiny_model):
    data = [Datum([5, 6, 7], [6, 7, 8]), Datum([5, 6, 9], [-100, 9, 1], [0, 1, -2]), Datum([4], [4], [0])]
    expected = plain.logprobs(plain.load(tiny_model("llama")), [data[0], Datum([5, 6, 9], [0, 9, 1])])
    output = learner.forward_backward(data)
    torch.testing.assert_close(output.logprobs, [expected[0], expected[1] * torch.tensor([0, 1, 1]), torch.zeros(1)])
    loss = -(expected[0].sum() + expected[1][1] - 2 * expected[1][2]).item()
    assert output.metrics == pytest.approx(
        {"loss:sum": loss, "loss:mean": loss / 5, "tokens:sum": 5, "n_sequences:sum": 3, "response_length:mean": 5 / 3}
    )
    metrics = learner.optim_step()
    assert metrics["update_successful:mean"] == metrics["timing/forward_backward_calls"] == 1
    assert metrics["timing/trainer_step_s"] > metrics["timing/optim_step_s"] > 0
    assert learner.get_info().items() >= {"is_lora": True, "lora_rank": 16, "optimizer_steps": 1}.items()


def test_a_batch_with_no_target_has_no_gradient(learner):
    assert learner.forward_backward([Datum([4, 5], [5, 6], [0, 0])]).metrics["loss:sum"] == 0
    assert learner.optim_step()["grad_norm:mean"] == 0


@pytest.mark.parametrize(
    ("data", "loss", "message"),
    [
        ([], "cross_entropy", "empty"),
        ([Datum([1, 2], [2])], "cross_entropy", "Datum 0: targets has shape"),
        ([Datum([1], [2]), Datum([1], [272])], "cross_entropy", "Datum 1: targets must be integers from 0 to 271"),
        ([Datum([1.5], [2])], "cross_entropy", "tokens must be integers"),
        ([Datum([1], [2])], "ppo", "no logprobs and no advantages"),
        ([Datum([1], [2])], "pop", "Did you mean 'ppo'"),
    ],
)
def test_bad_input_is_named(learner, data, loss, message):
    with pytest.raises(UserError, match=message):
        learner.forward_backward(data, loss)
    with pytest.raises(UserError, match="no gradient"):
        learner.optim_step()


def test_state_and_export(learner, tiny_model, tmp_path):
    step(learner, 0)
    learner.save_state(tmp_path / "state")
    step(learner, 1)
    expected = learner.forward(plain.forest()).flat
    learner.load_state(tmp_path / "state")
    step(learner, 1)
    assert torch.equal(learner.forward(plain.forest()).flat, expected)

    learner.export(tmp_path / "adapter")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "state"]
    loaded = peft.PeftModel.from_pretrained(plain.load(tiny_model("llama")), tmp_path / "adapter")
    theirs = [x[d.weights != 0] for d, x in zip(plain.forest(), plain.logprobs(loaded, plain.forest()), strict=True)]
    torch.testing.assert_close(torch.cat(theirs), expected, atol=1e-4, rtol=0)


def test_the_example_runs(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_loop.py", f"model.path={tiny_model('llama')}", "precision=fp32"])
    runpy.run_path(Path(__file__).parents[2] / "examples/own_loop.py")
    losses = [float(line.split()[3].rstrip(",")) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3
    assert (np.diff(losses) < 0).all()


def test_the_probe_passes(tiny_model, capsys):
    model = tiny_model("qwen3_5")
    capsys.readouterr()  # saving a model imports DeepSpeed, which prints
    main(["probe", f"model.path={model}", "data.renderer=role_colon"])
    findings = json.loads(capsys.readouterr().out)
    one, many = findings["arms"]["rank1"], findings["arms"]["rank32"]
    assert findings["failures"] == []
    assert one["initial_output_sha256"] == many["initial_output_sha256"]
    assert len({one["initial_output_sha256"], one["post_step_output_sha256"], many["post_step_output_sha256"]}) == 3
    assert one["reloaded_max_abs_logprob_diff"] == 0


@pytest.mark.parametrize("where", ["in training", "on reloading"])
def test_the_probe_fails_on_an_adapter_that_is_not_applied(tiny_model, monkeypatch, where):
    if where == "in training":
        monkeypatch.setattr(LoraLinear, "project", Projection.project)
    else:
        monkeypatch.setattr("trainer.training.start.Start.load", lambda *_: None)
    with pytest.raises(SystemExit, match="did not move" if where == "in training" else "reloads to values that differ"):
        main(["probe", f"model.path={tiny_model('llama')}"])
