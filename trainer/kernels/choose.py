"""Picks the kernels. On a GPU, each must first match its reference in output and gradient."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from trainer.config import Config
from trainer.distributed import World
from trainer.kernels.attention import attention
from trainer.kernels.delta import gated_delta
from trainer.kernels.layout import FORK_ROWS, Kernels, Layout

log = logging.getLogger(__name__)

TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01, and a misaligned mask over 0.3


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


def choose_kernels(config: Config, world: World, heads: AttentionShape, delta: DeltaShape | None) -> Kernels:
    device, dtype = world.device, torch.bfloat16
    if device.type == "cpu":
        return Kernels(attention="cpu-tiles")
    if config.precision == "fp32":  # the fast kernels would round to 16 bits or TF32
        return Kernels()
    candidates = ["flash-attn", "torch-varlen"] if find_spec("flash_attn") else ["torch-varlen"]
    sound = (name for name in candidates if is_sound(Kernels(attention=name), heads, device, dtype))
    fla = delta is not None and is_sound(Kernels(delta="fla-core"), delta, device, dtype)
    return Kernels(next(sound, "reference"), "fla-core" if fla else "reference")


def is_sound(kernels: Kernels, shape: AttentionShape | DeltaShape, device: torch.device, dtype: torch.dtype) -> bool:
    name = kernels.attention if isinstance(shape, AttentionShape) else kernels.delta
    try:
        error = kernel_error(kernels, shape, device, dtype)
    except Exception as failure:  # a kernel library can fail in any way on hardware it does not support
        log.warning("The %s kernel is not used: %s: %s", name, type(failure).__name__, failure)
        return False
    if not error <= TOLERANCE:
        log.warning("The %s kernel is not used: it is off from its reference by %.3g (relative).", name, error)
    return error <= TOLERANCE


def kernel_error(
    kernels: Kernels, shape: AttentionShape | DeltaShape, device: torch.device, dtype: torch.dtype
) -> float:
    """The largest relative error against the fp32 reference, over the output and every input's gradient."""
    parents = _small_forest(device)
    generator = torch.Generator(device).manual_seed(0)
    inputs = shape.inputs(lambda *size: torch.randn(size, generator=generator, device=device).to(dtype), len(parents))

    def run(kernels: Kernels, inputs: list[Tensor]) -> list[Tensor]:
        layout = Layout(parents, device, kernels)
        inputs = [x.detach().requires_grad_() for x in inputs]
        out = shape.run(inputs, layout.handle)
        grad = torch.randn(out.shape, generator=generator.manual_seed(1), device=device)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]

    pairs = zip(run(kernels, inputs), run(Kernels(), [x.float() for x in inputs]), strict=True)
    return float(torch.stack([(fast - exact).norm() / exact.norm() for fast, exact in pairs]).max())


def _small_forest(device: torch.device) -> np.ndarray:
    """A trunk with enough branches to fork from its state, a short fork in the last one, and a second tree."""
    trunk = 250
    parents = list(range(-1, trunk - 1))
    branches = [(trunk - 1, length) for length in [1, *[9] * (FORK_ROWS[device.type] // trunk), 70]]
    for parent, length in branches:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    for parent, length in [(len(parents) - 60, 20), (-1, 67)]:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return np.array(parents)
