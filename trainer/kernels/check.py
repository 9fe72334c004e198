"""The start-up check: a kernel's output and gradients against the fp32 reference, at the model's head sizes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.kernels.attention import attention
from trainer.kernels.delta import gated_delta
from trainer.kernels.layout import FORK_ROWS, Kernels, Layout
from trainer.kernels.rows import Ints

TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01, and a misaligned mask over 0.3
TUNING_LENGTH = 2048  # four sequences of it are a typical micro-batch


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    dim: int
    windowed: bool

    def inputs(self, draw: Callable[..., Tensor], nodes: int) -> list[Tensor]:
        return [draw(nodes, heads, self.dim) for heads in (self.heads, self.key_heads, self.key_heads)]

    def run(self, inputs: Sequence[Tensor], forest: Tensor) -> Tensor:
        q, k, v = inputs
        windows = [None, 24] if self.windowed else [None]
        return torch.cat([attention(q, k, v, forest, self.dim**-0.5, window) for window in windows])


@dataclass(frozen=True)
class DeltaShape:
    heads: int
    dim: int
    key_heads: int
    key_dim: int
    width: int

    def inputs(self, draw: Callable[..., Tensor], nodes: int) -> list[Tensor]:
        channels = self.heads * self.dim + 2 * self.key_heads * self.key_dim
        decay = -0.05 * draw(nodes, self.heads).float().abs()
        return [
            draw(nodes, channels),
            draw(channels, self.width) / 2,
            decay,
            draw(nodes, self.heads).sigmoid(),
        ]

    def run(self, inputs: Sequence[Tensor], forest: Tensor) -> Tensor:
        return gated_delta(*inputs, forest, self.key_heads, self.key_dim)


Shape = AttentionShape | DeltaShape


def kernel_error(kernels: Kernels, shape: Shape, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error against the fp32 reference, over the output and the inputs' gradients."""
    parents = small_forest(device)
    fast = _forward_backward(shape, Layout(parents, device, kernels), dtype, dtype)
    exact = _forward_backward(shape, Layout(parents, device, Kernels()), dtype, torch.float32)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(fast, exact, strict=True)]).max())


def autotune(kernels: Kernels, shape: DeltaShape, device: torch.device, dtype: torch.dtype) -> None:
    """Run the kernels at a realistic size, without and with a fork from the recurrent state.

    Triton times its configurations on the first input that it sees, and fla keeps the winner for every length.
    """
    trunk = max(FORK_ROWS[device.type], TUNING_LENGTH)
    for branches in ([(-1, TUNING_LENGTH)] * 4, [(-1, trunk), *[(trunk - 1, TUNING_LENGTH)] * 3]):
        _forward_backward(shape, Layout(forest_of(branches), device, kernels), dtype, dtype)


def _forward_backward(shape: Shape, layout: Layout, rounded_to: torch.dtype, dtype: torch.dtype) -> list[Tensor]:
    """The output and the gradients, computed in `dtype` from random inputs that are the same at every call."""
    generator = torch.Generator(layout.device).manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=layout.device).to(rounded_to)

    with torch.enable_grad():
        inputs = [x.to(torch.promote_types(x.dtype, dtype)).requires_grad_() for x in shape.inputs(draw, layout.size)]
        out = shape.run(inputs, layout.handle)
    return [out.detach(), *torch.autograd.grad(out, inputs, draw(*out.shape).to(out.dtype))]


def small_forest(device: torch.device) -> Ints:
    """A trunk with enough branches to fork from its state, a short fork in the last one, and a second tree."""
    trunk = 250
    lengths = [1, *[9] * (FORK_ROWS[device.type] // trunk), 70]
    branches = [(trunk - 1, length) for length in lengths]
    return forest_of([(-1, trunk), *branches, (trunk + sum(lengths) - 60, 20), (-1, 67)])


def forest_of(branches: Iterable[tuple[int, int]]) -> Ints:
    """Each node's parent, from each branch's parent (-1 for a new tree) and length."""
    parents: list[int] = []
    for parent, length in branches:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return np.array(parents)
