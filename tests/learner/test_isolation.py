"""A learner changes nothing for other code in its process, needs no planner, and keeps adapters apart."""

import gc
import threading
import weakref

import torch
import torch._functorch.config

from tests import plain, tiny
from trainer.engines import Setup
from trainer.engines.replicated import TrainedState
from trainer.model import skeleton
from trainer.model.build import FreshWeights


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


def test_two_adapters_take_turns_on_one_base(tiny_model):
    def learner():
        return plain.learner(tiny_model("llama"), "optim=adamw")

    shared, alone = learner(), learner()
    engine, first = shared.engine, shared.engine.state
    fresh = FreshWeights(engine.scorer, None, shared.config, shared.world.device)
    second = TrainedState(Setup("ddp", engine.scorer, fresh, torch.float32, shared.config, shared.world))
    for seed in range(2):
        shared.forward_backward(plain.forest(seed))
        engine.use(second)
        shared.forward_backward(plain.forest(seed + 5))
        shared.optim_step(0.1)
        engine.use(first)
        shared.forward_backward(plain.forest(9))
        shared.optim_step(0.01)
        for data in (plain.forest(seed), plain.forest(9)):
            alone.forward_backward(data)
        alone.optim_step(0.01)
    torch.testing.assert_close(plain.weights(shared), plain.weights(alone), rtol=0, atol=0)
    assert torch.equal(shared.forward(plain.forest()).flat, alone.forward(plain.forest()).flat)
    assert all(piece.values.any() for piece in second.masters.values())


def test_a_dropped_learner_frees_its_weights(tiny_model):
    learner = plain.learner(tiny_model("llama"))
    learner.forward_backward(plain.forest())
    storage = weakref.ref(learner.engine.scorer.lm.lm_head.weight.untyped_storage())
    del learner
    gc.collect()
    assert storage() is None
