"""The caller's random state is left alone, and dropout has a stream of its own."""

import base64
import pickle
import random

import numpy as np
import pytest
import torch

from tests import plain, tiny
from trainer.api import Learner, load_config
from trainer.checkpoint.store import Checkpoint

DROPOUT = {"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2}


def callers_state():
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


def summed(data, logprobs):
    return plain.cross_entropy(data, logprobs)


@pytest.mark.parametrize("name", ["qwen3_5", "gpt2", "mamba"])
def test_no_call_moves_the_callers_state(tiny_model, tmp_path, name):
    config = load_config([f"model.path={tiny_model(name)}", "adapter.dropout=0.2", "parallel.recompute=all"])
    data = plain.forest()[-3:]
    torch.manual_seed(1234)
    before = callers_state()
    learner = Learner(config)
    assert callers_state() == before
    for call, *arguments in [
        (learner.forward, data),
        (learner.forward_backward, data),
        (learner.forward_backward, data, summed),
        (learner.optim_step,),
        (learner.save_state, tmp_path / "state"),
        (learner.load_state, tmp_path / "state"),
        (learner.export, tmp_path / "adapter"),
    ]:
        torch.rand(1)  # or going back to a saved state would pass
        before = callers_state()
        call(*arguments)
        assert callers_state() == before, call


def test_dropout_follows_the_seed_and_the_checkpoint_but_not_the_caller(tiny_model, tmp_path):
    def build(seed):
        learner = Learner(load_config([f"model.path={folder}", "precision=fp32", "optim.lr=0", f"train.seed={seed}"]))
        learner.forward(plain.forest()[-1:])  # draws nothing
        return learner

    def masked(learner, callers_seed):
        torch.manual_seed(callers_seed)
        loss = learner.forward_backward(plain.forest()[-1:]).metrics["loss:sum"]
        learner.optim_step()
        return loss

    folder = tiny.save_model("gpt2", tmp_path / "model", **DROPOUT)
    learner, other = build(5), build(6)
    learner.save_state(tmp_path / "state")
    losses = [masked(learner, 0), masked(learner, 0)]
    assert len({*losses, masked(other, 0)}) == 3
    assert masked(build(5), 1) == losses[0]
    other.load_state(tmp_path / "state")
    assert [masked(other, 2), masked(other, 3)] == losses

    (stored,) = Checkpoint(tmp_path / "state").contents["random"]  # as format 1 holds it
    assert base64.b64decode(stored["cpu"]) == torch.manual_seed(5).get_state().numpy().tobytes()


def test_recomputation_and_both_passes_of_a_custom_loss_see_the_same_masks(tmp_path):
    folder = tiny.save_model("gpt2", tmp_path, **DROPOUT)

    def two_calls(loss, *overrides):
        learner = plain.learner(folder, "adapter.dropout=0.3", *overrides)
        logprobs = [learner.forward_backward(plain.forest()[-3:], loss).flat for _ in range(2)]
        assert not torch.equal(*logprobs)
        return logprobs, plain.gradient(learner)

    expected = two_calls("cross_entropy", "parallel.recompute=0")
    torch.testing.assert_close(two_calls("cross_entropy", "parallel.recompute=all"), expected)
    torch.testing.assert_close(two_calls(summed, "parallel.recompute=all"), expected)
