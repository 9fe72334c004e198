"""Attention over a forest on a CPU, with no gather and no mask.

A chain's keys are seen by the chain itself, causally, and by all its descendants, which follow it without
a gap. That is one call of PyTorch's flash kernel, aligned to the top left. The calls' results are merged
through their log-sum-exps. Shapes are those of varlen.py.
"""

import torch
from torch import Tensor

from trainer.kernels.layout import Layout
from trainer.kernels.varlen import Grads


def _batch(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


class Chains:
    def __init__(self, layout: Layout, scale: float) -> None:
        self.chains, self.scale = layout.chains, scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.zeros_like(q, dtype=torch.float32)
        lse = out.new_full(q.shape[:2], -torch.inf)
        for start, stop, end in self.chains:
            part, part_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *_batch(q[start:end], k[start:stop], v[start:stop]), 0.0, True, scale=self.scale
            )
            part_lse, seen = part_lse[0].T, lse[start:end]
            out[start:end].lerp_(part[0].transpose(0, 1).float(), (part_lse - seen).sigmoid_()[..., None])
            torch.logaddexp(seen, part_lse, out=seen)
        return out.to(q.dtype), lse.T

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.empty_like(k), torch.empty_like(v)
        for start, stop, end in self.chains:
            rows, keys = slice(start, end), slice(start, stop)
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *_batch(grad[rows], q[rows], k[keys], v[keys], out[rows]),
                lse[None, :, rows],
                0.0,
                True,
                scale=self.scale,
            )
            part, dk[keys], dv[keys] = (x[0].transpose(0, 1) for x in parts)
            dq[rows] += part
        return dq.to(q.dtype), dk, dv
