"""What can be known of the GPU kernels on a CPU: the code around them, their calls, and the start-up check."""

import ast
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels import flash_mock
from trainer.kernels import attention, check, head, recurrent, varlen
from trainer.kernels.cpu import tiling
from trainer.kernels.layout import Kernels, Layout

CPU = torch.device("cpu")
HEADS = check.AttentionShape(heads=4, key_heads=2, dim=16, windowed=True)
DELTA = check.DeltaShape(heads=4, dim=16, key_heads=2, key_dim=8, width=4)


@pytest.mark.parametrize(("kernels", "shape"), [(Kernels(attention="cpu-tiles"), HEADS), (Kernels(), DELTA)])
def test_bf16_rounding_passes_the_start_up_check(kernels, shape):
    assert 1e-4 < check.kernel_error(kernels, shape, CPU, torch.bfloat16) < check.TOLERANCE / 2


class WrongBackward(varlen.Reference):
    def backward(self, *arguments):
        dq, dk, dv = super().backward(*arguments)
        return dq, dk * 1.1, dv


class WindowOffByOne(varlen.Reference):
    def __init__(self, runs, scale, history):
        super().__init__(runs, scale, history and history - 1)


@pytest.mark.parametrize("kernel", [WrongBackward, WindowOffByOne])
def test_a_faulty_kernel_fails_the_start_up_check(kernel, monkeypatch):
    monkeypatch.setitem(attention.VARLEN, "faulty", kernel)
    assert check.kernel_error(Kernels(attention="faulty"), HEADS, CPU, torch.bfloat16) > check.TOLERANCE


@pytest.mark.parametrize("name", ["flash-attn-3", "flash-attn-4"])
@pytest.mark.parametrize("window", [None, 1, 24])
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(2, 2, 64), (4, 1, 128), (4, 2, 256)])
def test_flash_wrappers_ask_for_the_reference_s_attention(name, window, heads, key_heads, dim, monkeypatch):
    monkeypatch.setattr(varlen.Flash3, "interface", flash_mock, raising=False)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", flash_mock)
    runs = Layout(check.small_forest(CPU), CPU, Kernels()).runs(history := window and window - 1)
    torch.manual_seed(0)
    q, grad = torch.randn(2, sum(runs.new.lengths), heads, dim)
    k, v = torch.randn(2, sum(runs.bounds.lengths), key_heads, dim)

    def run(name):
        kernel = attention.VARLEN[name](runs, 0.07, history)
        out, lse = kernel.forward(q, k, v)
        return out, lse, *kernel.backward(grad, q, k, v, out, lse)

    torch.testing.assert_close(run(name), run("reference"))


def test_the_start_up_forest_forks_from_a_state_and_replays_history():
    parents = check.small_forest(CPU)
    waves = Layout(parents, CPU, Kernels()).recurrence(history=3).waves
    assert len(waves) == 2
    assert sum(sum(wave.bounds.lengths) for wave in waves) > len(parents)


@pytest.mark.parametrize("history", [None, 3])
def test_torch_flash_calls_fit_the_operators_schemas(history):
    runs = Layout(np.array([-1, 0, 1, 1, 3]), CPU, Kernels()).runs(history)
    q, k = (torch.empty(rows, heads, 16, dtype=torch.bfloat16, device="meta") for rows, heads in [(5, 4), (7, 2)])
    kernel = varlen.TorchFlash(runs, 0.25, history)
    out, lse = kernel.forward(q, k, k)
    assert (out.shape, lse.shape) == (q.shape, (4, 5))
    assert [grad.shape for grad in kernel.backward(out, q, k, k, out, lse)] == [q.shape, k.shape, k.shape]


def signature_only(monkeypatch, module, file, name, result):
    """Stand in for a function that cannot be imported without a GPU, with the signature from its source."""
    package = find_spec(module.split(".")[0])
    if package is None:
        pytest.skip(f"{module} is not installed")
    tree = ast.parse((Path(package.origin).parent / file).read_text())
    (found,) = [node for node in tree.body if getattr(node, "name", None) == name]
    found.args.kwarg = None  # it would swallow a misspelt name
    scope = {"result": result}
    exec(f"from __future__ import annotations\ndef {name}({ast.unparse(found.args)}): return result", scope)
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: scope[name]}))


def test_fla_calls_fit_the_installed_signatures(monkeypatch):
    x, bounds = torch.ones(3, 2), Layout(np.array([-1, 0, 1]), CPU, Kernels()).runs(None).bounds
    result = x[None], x
    signature_only(monkeypatch, "fla.modules.causal_conv1d", "modules/causal_conv1d/ops.py", "causal_conv1d", result)
    signature_only(
        monkeypatch, "fla.ops.gated_delta_rule", "ops/gated_delta_rule/chunk.py", "chunk_gated_delta_rule", result
    )
    assert recurrent.Fla.convolve(x, x, bounds).shape == x.shape
    assert recurrent.Fla.scan(x, x, x, x, x, None, bounds)[0].shape == x.shape


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("mode", ["evaluation", "frozen", "trained"])
def test_the_head_never_holds_more_than_a_block_of_logits(mode, monkeypatch):
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", (64, 200))
    hidden, weight = torch.randn(1000, 8, requires_grad=True), torch.randn(500, 8, requires_grad=mode == "trained")
    with Largest() as largest, torch.set_grad_enabled(mode != "evaluation"):
        logprobs = head.target_logprobs(hidden, weight, None, head.Scoring(torch.randint(500, (1000,))))
        if mode != "evaluation":
            logprobs.sum().backward()
    assert largest.elements == 64 * 200


@pytest.mark.parametrize("cap", [None, 5.0])
@pytest.mark.parametrize("trained", ["nothing", "weight", "rows"])
def test_the_head_is_exact_across_blocks(trained, cap, monkeypatch):
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", (24, 100))
    torch.manual_seed(0)
    hidden, weight = torch.randn(50, 8, requires_grad=True), torch.randn(201, 8, requires_grad=trained == "weight")
    ids, rows = (torch.tensor([200, 0, 100, 99]), torch.randn(4, 8, requires_grad=True))
    labels, grad = torch.cat([ids, torch.randint(201, (46,))]), torch.randn(50)
    inputs = [hidden, *{"nothing": [], "weight": [weight], "rows": [rows]}[trained]]
    if trained != "rows":
        ids = rows = None
    logits = hidden @ (weight if rows is None else weight.index_copy(0, ids, rows)).T
    expected = (logits if cap is None else cap * (logits / cap).tanh()).log_softmax(1)[range(50), labels]
    got = head.target_logprobs(hidden, weight, rows, head.Scoring(labels, ids, cap))
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, inputs, grad)] for out in (got, expected)))


def test_a_confident_target_keeps_its_gradient_in_bf16():
    weight, hidden = torch.eye(4).bfloat16(), torch.tensor([[9.0, 0, 0, 0]], dtype=torch.bfloat16, requires_grad=True)
    head.target_logprobs(hidden, weight, None, head.Scoring(torch.tensor([0]))).backward()
    assert hidden.grad[0].tolist() == pytest.approx([3.7e-4, -1.23e-4, -1.23e-4, -1.23e-4], rel=0.01)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (1, 20), (6, 0)])
def test_cpu_tiles_stay_precise_with_large_scores(spread, offset, window, monkeypatch):
    """A shared offset puts every score near 400. A wide spread puts the best key far above the guess."""
    monkeypatch.setattr(tiling, "BLOCK_PAIRS", 64 * 96)
    parents = check.small_forest(CPU)
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(len(parents), heads, 16) for heads in (4, 2, 2, 4))
    q, k = spread * q, spread * k
    q[..., :4], k[..., :4] = offset, offset

    def run(kernel, dtype):
        layout = Layout(parents, CPU, Kernels(kernel))
        inputs = [x.bfloat16().to(dtype).requires_grad_() for x in (q, k, v)]
        out = attention.attention(*inputs, layout.handle, 0.25, window)
        dq, dk, dv = torch.autograd.grad(out, inputs, grad.to(dtype))
        return out.detach(), dq[..., 4:], dk[..., 4:], dv

    pairs = zip(run("cpu-tiles", torch.bfloat16), run("reference", torch.float32), strict=True)
    assert max((got - exact).norm() / exact.norm() for got, exact in pairs) < 0.02
