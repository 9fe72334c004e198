"""FP8: each layer against its arithmetic written out, and real weights against bf16."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from bench.fp8 import MODEL, losses
from tests import plain
from trainer.config.schema import AdapterConfig
from trainer.distributed.devices import lacks_bf16
from trainer.kernels import fp8
from trainer.kernels.lora import sum_of_products
from trainer.model.blocks import compile_rows
from trainer.model.lora import LoraLinear, _fused
from trainer.model.projection import Projection

WIDTH, SIZES, ROWS = 64, (96, 32), 50
ARITHMETIC = 0.01  # from the same arithmetic in fp32; bf16's rounding gives half of this
EXACT = 0.045  # from unquantized matmuls, in the median row; 3 bits in each factor give 3.7%


def spread(*size):
    """Rows that differ by a factor of up to a million, which no one scale could serve."""
    return (torch.randn(size) * torch.logspace(-4, 2, size[0])[torch.randperm(size[0]), None]).bfloat16()


def on_grid(x, scale_type=torch.float32):
    scales = (x.abs().amax(1, keepdim=True) / 448).to(scale_type).float()
    return (x * (1 / scales)).clamp(-448, 448).to(torch.float8_e4m3fn).float(), scales


def layers(lora, trained):
    for size in SIZES:
        base = torch.nn.Linear(WIDTH, size, dtype=torch.bfloat16).requires_grad_(trained)
        base.weight.data *= torch.logspace(-1, 1, size)[:, None]
        base.bias.data *= 1e-4
        weight = base.weight.detach().clone()
        layer = LoraLinear(base, "fp8", AdapterConfig(rank=2, alpha=4)) if lora else Projection(base, "fp8")
        for name in () if trained else ("weight", "weight_scales"):
            stored = getattr(layer, name).view(-1)
            for start, stop in [(0, 7), (7, len(stored))]:  # a shard may begin inside a row
                stored[start:stop] = layer.read_quantized(lambda a, b: weight.flatten()[a:b], name, start, stop)  # noqa: B023
        if lora:
            layer.lora_A.data.normal_(0, 0.1), layer.lora_B.data.normal_(0, 0.1)
        yield layer, weight.float()


def by_row(got, expected):
    return torch.stack([(a - b).norm(dim=-1) / b.norm(dim=-1) for a, b in zip(got, expected, strict=True)]).detach()


def errors(lora, trained, compiled=False):
    """Of outputs and the input's gradient, from the two standards. Weights' gradients are checked on the way."""
    torch.manual_seed(0)
    made, weights = zip(*layers(lora, trained), strict=True)
    x, grads = spread(ROWS, WIDTH).requires_grad_(), spread(ROWS, sum(SIZES)).split(SIZES, 1)

    def run(x):
        return _fused(made, x) if lora else tuple(layer(x) for layer in made)

    outs = (compile_rows(run) if compiled else run)(x)
    parameters = [p for layer in made for p in layer.parameters() if p.requires_grad]
    by_x, *by_parameters = torch.autograd.grad(outs, [x, *parameters], grads)

    def extra(layer):
        return layer.bias.float() + (2 * x.float() @ layer.lora_A.float().T @ layer.lora_B.float().T if lora else 0)

    extras = [extra(layer).expand(ROWS, -1) for layer in made]
    live = [layer.weight.float() for layer in made] if trained else weights
    exact = [F.linear(x.float(), weight) + extra for weight, extra in zip(live, extras, strict=True)]
    exact_x, *expected = torch.autograd.grad(exact, [x, *parameters], grads, retain_graph=True)
    assert all((a - b).norm() < ARITHMETIC * b.norm() for a, b in zip(by_parameters, expected, strict=True))

    codes, scales = zip(*(on_grid(w, torch.float32 if trained else torch.bfloat16) for w in weights), strict=True)
    rounded = torch.mul(*on_grid(x.float()))
    emulated = [rounded @ (c * s).T + e for c, s, e in zip(codes, scales, extras, strict=True)]
    scaled = [grad.float() * scale.T for grad, scale in zip(grads, scales, strict=True)]
    if lora:  # siblings share one matmul
        emulated_x = (
            torch.mul(*on_grid(torch.cat(scaled, 1))) @ torch.cat(codes) + torch.autograd.grad(extras, x, grads)[0]
        )
    else:
        emulated_x = sum(torch.mul(*on_grid(each)) @ c for each, c in zip(scaled, codes, strict=True))
    got = [each.float() for each in (*outs, by_x)]
    return by_row(got, [*emulated, emulated_x]).max(), by_row(got, [*exact, exact_x]).median(1).values.max()


@pytest.mark.parametrize(
    ("lora", "trained", "compiled"),
    [(True, False, False), (True, False, True), (False, False, False), (False, True, False), (False, True, True)],
)
def test_a_layer_follows_its_arithmetic(lora, trained, compiled):
    arithmetic, exact = errors(lora, trained, compiled)
    assert arithmetic < ARITHMETIC < exact < EXACT


def scaled_wrongly(matmul):
    return lambda left, codes, fast: matmul(left, codes, fast) * (1 if fast else 1.02)


def one_scale(scales):
    return lambda *parts: scales(*parts).max().expand(len(parts[0]))


def coarser(cast):
    return lambda x, scales: cast(x, scales).float().to(torch.float8_e5m2).float().clamp(-448, 448).to(fp8.E4M3)


@pytest.mark.parametrize(("name", "fault"), [("_matmul", scaled_wrongly), ("_scales", one_scale), ("_cast", coarser)])
def test_a_wrong_kernel_fails_that_bound(name, fault, monkeypatch):
    monkeypatch.setattr(fp8, name, fault(getattr(fp8, name)))
    assert errors(lora=True, trained=False)[0] > ARITHMETIC


def test_frozen_weights_take_one_byte_and_are_not_quantized_again(tiny_model, monkeypatch):
    learner = plain.learner(tiny_model("llama"), "precision=fp8", "adapter.targets=[q_proj,k_proj]")
    layers = [each for each in learner.engine.scorer.modules() if isinstance(each, Projection)]
    assert [layer.weight.dtype for layer in layers] == [torch.uint8] * 14
    monkeypatch.delattr(fp8, "quantize")
    learner.forward_backward(plain.forest())
    assert learner.optim_step()["grad_norm:mean"] > 0


class MatmulsInFp32(TorchDispatchMode):
    """What bf16 hardware computes. Without such hardware, PyTorch's own would take minutes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname == "_scaled_mm":  # its scales are 1
            return (args[0].float() @ args[1].float()).bfloat16()
        if func._opname == "sum_of_products":  # a mode does not reach into an operator by itself
            with self:
                return sum_of_products._init_fn(*args)
        if func._opname in ("mm", "addmm_") and args[0].dtype == torch.bfloat16:
            result = func(*(x.float() for x in args))
            return result.bfloat16() if func._opname == "mm" else args[0].copy_(result)
        return func(*args, **(kwargs or {}))


def test_real_weights_learn_as_in_bf16():
    overrides = [f"model.path={MODEL}", "data=demo", "train.batch_size=4", "train.max_steps=6", "optim.lr=1e-3"]
    with MatmulsInFp32() if lacks_bf16() else nullcontext():
        bf16, fp8 = (np.array(losses([*overrides, f"precision={precision}"])) for precision in ("bf16", "fp8"))
    learned = bf16[0] - bf16[-1]
    assert learned > 1
    assert 1e-4 < abs(fp8 - bf16).max() < 0.06 * learned
