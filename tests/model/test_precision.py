"""bf16, and the inexact modes that are opt-in."""

import pytest
import torch
import torch.nn.functional as F

from tests import plain
from trainer.config.schema import AdapterConfig, OptimConfig
from trainer.engines.optimizer import Optimizer
from trainer.engines.pieces import whole
from trainer.model.blocks import compile_rows
from trainer.model.lora import LoraLinear


def test_a_weight_of_one_moves_by_steps_that_bf16_cannot_hold(tiny_model):
    learner = plain.learner(tiny_model("llama"), "precision=bf16", "adapter=none", "optim=adamw")
    learner.engine.masters()["model.norm.weight"].values.fill_(1.0)
    learner.engine.refresh()
    for _ in range(100):
        learner.forward_backward([plain.datum([5, 6, 7, 8])])
        learner.optim_step(1e-5)
    assert (plain.weights(learner)["model.norm.weight"] - 1).abs().median() == pytest.approx(1e-3, rel=0.1)


def overall_error(learner, reference):
    data = plain.forest()
    learner.forward_backward(data)
    got, expected = plain.gradient(learner), reference.gradient(plain.cross_entropy(data, reference.logprobs(data)))
    flat = [{"all": torch.cat([each[name].flatten() for name in expected])} for each in (got, expected)]
    return plain.error(*flat)


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_bf16_and_fp8_gradients_are_near_the_fp32_one(tiny_model, adapter):
    bf16, fp8 = (plain.learner(tiny_model("llama"), f"precision={p}", f"adapter={adapter}") for p in ("bf16", "fp8"))
    reference = plain.Plain(tiny_model("llama"), plain.weights(bf16))
    assert overall_error(bf16, reference) < 0.05 < overall_error(fp8, reference) < 0.32


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_qlora_is_exact_against_its_dequantized_model(tiny_model, name):
    learner = plain.learner(tiny_model(name), "adapter=qlora", "adapter.targets=[q_proj,up_proj]")
    assert learner.engine.scorer.lm.model.layers[0].mlp.down_proj.weight.dtype == torch.uint8
    reference = plain.Plain(tiny_model(name), plain.weights(learner), model=plain.dequantized(tiny_model(name)))
    plain.assert_exact(learner, reference, plain.forest())


def test_8_bit_adamw_follows_adamw_and_restores_exactly(tiny_model):
    plain.learner(tiny_model("llama"))  # for its process group

    def train(name, steps, restore_from=None):
        masters = {"w": whole(torch.zeros(10, 100))}
        optimizer = Optimizer(OptimConfig(name=name), masters, torch.device("cpu"), 1, False)
        if restore_from:
            masters["w"].values.copy_(restore_from[0])
            optimizer.restore(restore_from[1].state(), restore_from[1].steps)
        for step in steps:
            optimizer.step(masters, {"w": torch.randn(1000, generator=torch.Generator().manual_seed(step))}, 1e-2)
        return masters["w"].values, optimizer

    exact, small = train("adamw", range(10))[0], train("adamw8bit", range(10))[0]
    assert 1e-4 < (small - exact).norm() / exact.norm() < 0.05
    assert torch.equal(train("adamw8bit", range(5, 10), train("adamw8bit", range(5)))[0], small)


@pytest.mark.parametrize("way", ["plain", "compiled", "dropout", "nf4", "fp8"])
def test_a_lora_update_below_bf16s_resolution_is_not_rounded_away(way):
    torch.manual_seed(0)
    config = AdapterConfig(rank=1, alpha=1, dropout=0.1 * (way == "dropout"))
    base = torch.nn.Linear(64, 256, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    weight = base.weight.uniform_(0.9 / 64, 1.1 / 64).flatten()
    layer = LoraLinear(base, way if way in ("nf4", "fp8") else "plain", config)
    for name in ("weight", "weight_scales") if way in ("nf4", "fp8") else ():
        stored = getattr(layer, name).view(-1)
        stored.copy_(layer.read_quantized(lambda start, stop: weight[start:stop], name, 0, len(stored)))
    layer.lora_A.data.fill_(1 / 64)
    run = compile_rows(layer.forward) if way == "compiled" else layer
    x, means = 1.5 + 0.1 * torch.randn(512, 64).bfloat16(), []
    for value in (0, 2**-10):  # outputs near 1.5 lie 2**-7 apart
        layer.lora_B.data.fill_(value)
        means.append(run(x).double().mean().item())
    assert means[1] - means[0] == pytest.approx(1.5 * 2**-10, rel=0.05)


def test_lora_dropout_has_pefts_gradient():
    layer = LoraLinear(
        torch.nn.Linear(8, 6).requires_grad_(False), "plain", AdapterConfig(rank=2, alpha=6, dropout=0.5)
    )
    inputs = [torch.randn(5, 8, requires_grad=True), *map(torch.nn.init.normal_, (layer.lora_A, layer.lora_B))]

    def formula(x):
        return F.linear(x, layer.weight, layer.bias) + 3 * F.dropout(x, 0.5) @ layer.lora_A.T @ layer.lora_B.T

    def results(function):
        torch.manual_seed(0)
        out = function(inputs[0])
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    torch.testing.assert_close(results(layer), results(formula), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_frozen_weights_that_qwen3_5_publishes_in_fp32_are_not_rounded(tiny_model, engine):
    learner = plain.learner(tiny_model("qwen3_5"), "precision=bf16", f"parallel={engine}")
    ours, seen = learner.engine.scorer.lm.model.layers[0].linear_attn, []
    ours.register_forward_hook(lambda *_: seen.extend([ours.A_log.clone(), ours.norm.weight.clone()]))
    learner.forward(plain.forest())
    stock = plain.load(tiny_model("qwen3_5")).model.layers[0].linear_attn
    torch.testing.assert_close(seen, [stock.A_log, stock.norm.weight], rtol=0, atol=0)
