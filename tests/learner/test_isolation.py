"""A learner changes nothing for other code in its process, and needs no planner when every setting is given."""

import threading

import torch
import torch._functorch.config

from tests import plain, tiny
from trainer.model import skeleton


def test_compiling_leaves_pytorchs_settings_alone(tiny_model):
    def settings():
        return [each.get_config_copy() for each in (torch._dynamo.config, torch._functorch.config)]

    before = settings()
    plain.learner(tiny_model("llama"), "compile=on").forward(plain.forest())
    assert settings() == before


def test_another_threads_modules_get_real_weights(monkeypatch):
    build, made = skeleton.AutoModelForCausalLM.from_config, []

    def with_company(*args, **options):
        thread = threading.Thread(target=lambda: made.append(torch.nn.Linear(2, 2)))
        thread.start()
        thread.join()
        return build(*args, **options)

    monkeypatch.setattr(skeleton.AutoModelForCausalLM, "from_config", with_company)
    assert skeleton.build_skeleton(tiny.config("llama"), torch.float32).lm_head.weight.is_meta
    assert not made[0].weight.is_meta


def test_given_settings_need_no_planner(tiny_model, monkeypatch):
    for name in ("choose_settings", "fit"):
        monkeypatch.delattr(f"trainer.learner.learner.{name}")
    learner = plain.learner(tiny_model("llama"), "parallel=ddp", "packing.tokens=72", "parallel.recompute=1")
    plain.assert_exact(learner, plain.Plain(tiny_model("llama"), plain.weights(learner)), plain.forest())
