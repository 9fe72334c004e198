"""fla's own Triton kernels, with real numbers, through the operator that the model calls."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.nullgpu.calls import Cases
from trainer.kernels import layout
from trainer.kernels.delta import gated_delta

HEADS, KEY_HEADS, DIM, WIDTH = 2, 1, 128, 4  # Qwen3.5's head size, head ratio and convolution
NAMES = ("output", "qkv", "weight", "decay", "beta")
NEVER = 10**9
# A branch is its parent node (-1 starts a tree) and its length. fla works in chunks of 64 rows.
# This tree has a fork under a fork, and one that is closer to the root than the convolution is wide.
TREE = [(-1, 66), (65, 12), (75, 9), (65, 1), (1, 5)]
# name -> branches, the rows from which a fork starts from the recurrent state, number type, whether the weight trains
CASES = {
    "no sharing": ([(-1, 130), (-1, 1)], NEVER, torch.float32, True),
    "replayed prefixes": (TREE, NEVER, torch.float32, True),
    "state forks": (TREE, 10, torch.float32, True),
    "state forks in bf16, frozen": (TREE, 10, torch.bfloat16, False),
}
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.015}


def parents_of(branches):
    parents = []
    for parent, length in branches:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return np.array(parents)


def node_by_node(qkv, weight, decay, beta, parents):
    """The definition: each node convolves its ancestors' inputs, and updates its parent's state."""
    windows, states = {-1: qkv.new_zeros(WIDTH, qkv.shape[1])}, {-1: qkv.new_zeros(HEADS, DIM, DIM)}
    outputs = []
    for node, parent in enumerate(parents):
        windows[node] = torch.cat([windows[parent][1:], qkv[node, None]])
        q, k, v = F.silu((windows[node] * weight.T).sum(0)).view(-1, 1, DIM).split([KEY_HEADS, KEY_HEADS, HEADS])
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        state = states[parent] * decay[node, :, None, None].exp()
        states[node] = state + k.mT @ (beta[node, :, None, None] * (v - k @ state))
        outputs.append((q @ states[node])[:, 0] * DIM**-0.5)
    return torch.stack(outputs)


def compare(name):
    """Relative errors against fp64, and how often each Triton kernel ran in the forward pass."""
    from tests.nullgpu import interpreter

    branches, fork_rows, dtype, trains = CASES[name]
    interpreter.interpret_fla()
    interpreter.Rounding.tf32 = dtype == torch.bfloat16
    layout.FORK_ROWS["cpu"] = fork_rows
    torch.manual_seed(0)
    parents, channels = parents_of(branches), (HEADS + 2 * KEY_HEADS) * DIM
    qkv, weight = torch.randn(len(parents), channels), torch.randn(channels, WIDTH) / 2
    decay, beta = -0.05 * torch.rand(len(parents), HEADS), torch.rand(len(parents), HEADS)
    inputs, grad = [qkv.to(dtype), weight.to(dtype), decay, beta.to(dtype)], torch.randn(len(parents), HEADS, DIM)

    def differentiate(function, inputs):
        leaves = {
            key: x.requires_grad_() for key, x in zip(NAMES[1:], inputs, strict=True) if trains or key != "weight"
        }
        out = function(*inputs)
        grads = torch.autograd.grad(out, list(leaves.values()), grad.to(dtype).to(out.dtype))
        return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}

    def operator(*inputs):
        with interpreter.launches() as forward:
            out = gated_delta(*inputs, forest.handle, KEY_HEADS, DIM)
        launched.update(forward)
        return out

    forest, launched = layout.Layout(parents, torch.device("cpu"), layout.Kernels(delta="fla-core")), Counter()
    exact = differentiate(lambda *inputs: node_by_node(*inputs, parents), [x.double() for x in inputs])
    fast = differentiate(operator, inputs)
    return {key: float((fast[key] - x).norm() / x.norm()) for key, x in exact.items()}, launched


@pytest.fixture(scope="module")
def results(nullgpu):
    with patch.dict("os.environ", TRITON_INTERPRET="1"):
        return Cases(compare, CASES, count=0)


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_are_the_recurrences(results, name):
    errors, _ = results[name]
    assert all(error < TOLERANCE[CASES[name][2]] for error in errors.values()), errors


@pytest.mark.parametrize(("name", "scans"), [("no sharing", 1), ("replayed prefixes", 1), ("state forks", 3)])
def test_each_level_of_state_forks_is_one_more_scan(results, name, scans):
    _, launched = results[name]
    assert sum(count for kernel, count in launched.items() if "gated_delta_rule_fwd_kernel_h" in kernel) == scans
    assert any("conv1d" in kernel for kernel in launched)
