"""Causal attention over sequences laid end to end, aligned to the bottom right.

q, out: [queries, heads, dim]. k, v: [keys, key heads, dim]. lse: [heads, queries], in fp32.
`history` is how many earlier keys a query sees, or None for all of them.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from trainer.kernels.layout import Runs

Grads = tuple[Tensor, Tensor, Tensor]
BLOCK = 256  # queries that the reference scores at a time


class Varlen(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads: ...


class Reference:
    def __init__(self, runs: Runs, scale: float, history: int | None) -> None:
        self.runs, self.scale, self.history = runs, scale, history

    def _scores(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Blocks of queries, the keys they can see, and their scores: [key heads, group, queries, keys]."""
        for (start, stop), (first_key, last_key) in zip(self.runs.new.spans, self.runs.bounds.spans, strict=True):
            shift = last_key - stop
            history = last_key if self.history is None else self.history
            for low in range(start, stop, BLOCK):
                rows = slice(low, min(low + BLOCK, stop))
                keys = slice(max(first_key, low + shift - history), rows.stop + shift)
                back = torch.arange(rows.start, rows.stop, device=q.device)[:, None] + shift
                back = back - torch.arange(keys.start, keys.stop, device=q.device)
                scores = torch.einsum("qhgd,khd->hgqk", q[rows], k[keys]) * self.scale
                yield rows, keys, scores.masked_fill_((back < 0) | (back > history), -torch.inf)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        grouped, values = q.float().unflatten(1, (k.shape[1], -1)), v.float()
        out, lse = [], []
        for _, keys, scores in self._scores(grouped, k.float()):
            lse.append(scores.logsumexp(-1))
            out.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values[keys]))
        return torch.cat(out).flatten(1, 2).to(q.dtype), torch.cat(lse, -1).flatten(0, 1)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        dtype = q.dtype
        q, grad = (x.float().unflatten(1, (k.shape[1], -1)) for x in (q, grad))
        k, v = k.float(), v.float()
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows, keys, scores in self._scores(q, k):
            p = scores.softmax(-1)
            dp = torch.einsum("qhgd,khd->hgqk", grad[rows], v[keys])
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * self.scale
            dq[rows] = torch.einsum("hgqk,khd->qhgd", ds, k[keys])
            dk[keys] += torch.einsum("hgqk,qhgd->khd", ds, q[rows])
            dv[keys] += torch.einsum("hgqk,qhgd->khd", p, grad[rows])
        return dq.flatten(1, 2).to(dtype), dk.to(dtype), dv.to(dtype)


class _Flash:
    """What the two builds of FlashAttention-2 share.

    Their two halves are called directly, because their autograd wrappers would store the gathered keys.
    """

    def __init__(self, runs: Runs, scale: float, history: int | None) -> None:
        self.scale = scale
        self.sizes: tuple[Any, ...] = (
            runs.new.device,
            runs.bounds.device,
            runs.new.longest,
            runs.bounds.longest,
        )
        self.window: dict[str, Any] = {
            "window_size_left": -1 if history is None else history,
            "window_size_right": 0,
        }


class TorchFlash(_Flash):
    """The kernels behind torch.nn.attention.varlen."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self.sizes, 0.0, True, False, scale=self.scale, **self.window
        )
        return out, lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        no_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
        return torch.ops.aten._flash_attention_backward(
            grad, q, k, v, out, lse, *self.sizes, 0.0, True, *no_dropout, scale=self.scale, **self.window
        )


class FlashAttn(_Flash):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        out, lse, *_ = _flash_attn_varlen_forward(q, k, v, *self.sizes, 0.0, self.scale, True, **self.window)
        return out, lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        unused = {"softcap": 0.0, "alibi_slopes": None, "deterministic": False}
        _flash_attn_varlen_backward(
            grad, q, k, v, out, lse, *grads, *self.sizes, 0.0, self.scale, True, **self.window, **unused
        )
        return grads
