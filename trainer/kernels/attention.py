"""Attention over a forest, as one operator that the compiler does not look into."""

from typing import Any

import torch
from torch import Tensor

from trainer.kernels.cpu.attention import Tiles
from trainer.kernels.layout import Layout
from trainer.kernels.rows import Runs
from trainer.kernels.varlen import Flash3, Flash4, Grads, Reference, TorchFlash, Varlen

VARLEN: dict[str, Any] = {
    "flash-attn-3": Flash3,
    "flash-attn-4": Flash4,
    "torch-varlen": TorchFlash,
    "reference": Reference,
}


def attention(q: Tensor, k: Tensor, v: Tensor, forest: Tensor, scale: float, window: int | None) -> Tensor:
    """Each node attends to its path's last `window` nodes, itself included.

    q and the result: [nodes, heads, dim]. k, v: [nodes, key heads, dim]. forest: a Layout's handle.
    """
    return _forward(q, k, v, forest, scale, window)[0]


class _AlongPaths:
    """Gathers each path's keys for a variable-length kernel, and again in the backward pass."""

    def __init__(self, runs: Runs, kernel: Varlen) -> None:
        self.runs, self.kernel = runs, kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(q, self.runs.gather(k), self.runs.gather(v))

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        dq, dk, dv = self.kernel.backward(grad, q, self.runs.gather(k), self.runs.gather(v), out, lse)
        return dq, self.runs.gather.transpose(dk), self.runs.gather.transpose(dv)


def _kernel(forest: Tensor, scale: float, window: int | None) -> Varlen:
    layout = Layout.of(forest)
    if layout.kernels.attention == "cpu-tiles":
        return Tiles(layout, scale, window, lambda: _along_paths("reference", layout, scale, window))
    return _along_paths(layout.kernels.attention, layout, scale, window)


def _along_paths(name: str, layout: Layout, scale: float, window: int | None) -> Varlen:
    history = None if window is None else window - 1
    runs = layout.runs(history)
    return _AlongPaths(runs, VARLEN[name](runs, scale, history))


@torch.library.custom_op("espalier::attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, forest: Tensor, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    out, lse = _kernel(forest, scale, window).forward(*(x.contiguous() for x in (q, k, v)))
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("espalier::attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    forest: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = (x.contiguous() for x in (grad, q, k, v, out, lse))
    dq, dk, dv = (x.to(q.dtype).contiguous() for x in _kernel(forest, scale, window).backward(*inputs))
    return dq, dk, dv


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Grads:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, forest, *ctx.options = inputs
    ctx.save_for_backward(q, k, v, *output, forest)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
