"""Causal attention over sequences laid end to end, aligned to the bottom right.

q, out: [queries, heads, dim]. k, v: [keys, key heads, dim]. lse: [heads, queries], in fp32.
`history` is how many earlier keys a query sees, or None for all of them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from trainer.kernels.rows import Runs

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
    """What the FlashAttention kernels share.

    Their two halves are called directly, because their autograd wrappers would store the gathered keys.
    """

    def __init__(self, runs: Runs, scale: float, history: int | None) -> None:
        self.scale = scale
        self.sizes: dict[str, Any] = {
            "cu_seqlens_q": runs.new.device,
            "cu_seqlens_k": runs.bounds.device,
            "max_seqlen_q": runs.new.longest,
            "max_seqlen_k": runs.bounds.longest,
        }
        self.window: dict[str, Any] = {
            "window_size_left": -1 if history is None else history,
            "window_size_right": 0,
        }


class TorchFlash(_Flash):
    """FlashAttention-2, as the kernels behind torch.nn.attention.varlen."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self.sizes.values(), 0.0, True, False, scale=self.scale, **self.window
        )
        return out, lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        no_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
        return torch.ops.aten._flash_attention_backward(
            grad, q, k, v, out, lse, *self.sizes.values(), 0.0, True, *no_dropout, scale=self.scale, **self.window
        )


class Flash3(_Flash):
    """FlashAttention-3, from a prebuilt folder that `load` imports."""

    interface: ClassVar[Any]

    @classmethod
    def load(cls, folder: Path) -> None:
        from kernels import get_local_kernel

        cls.interface = get_local_kernel(folder).flash_attn_interface

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.interface._flash_attn_forward(
            q, k, v, softmax_scale=self.scale, causal=True, **self.sizes, **self.window
        )
        return out, lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        options = {"softmax_scale": self.scale, "is_causal": True, **self.sizes, **self.window}
        self.interface._flash_attn_backward(grad, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, **options)
        return dq, dk, dv


class Flash4(_Flash):
    """FlashAttention-4, which compiles its kernels at their first call."""

    # The longest lengths are only upper bounds. It would compile other kernels for bounds within one tile.
    LEAST_BOUND = 512

    def __init__(self, runs: Runs, scale: float, history: int | None) -> None:
        super().__init__(runs, scale, history)
        bounds = {key: max(self.sizes[key], self.LEAST_BOUND) for key in ("max_seqlen_q", "max_seqlen_k")}
        self.options = {"softmax_scale": scale, "causal": True, **self.sizes, **bounds, **self.window}

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        from flash_attn.cute.interface import _flash_attn_fwd

        out, lse, *_ = _flash_attn_fwd(q, k, v, return_lse=True, **self.options)
        return out, lse

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> Grads:
        from flash_attn.cute.interface import _flash_attn_bwd

        return _flash_attn_bwd(q, k, v, out, grad, lse, **self.options)
