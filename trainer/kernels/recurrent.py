"""The gated delta rule and its causal convolution, over sequences laid end to end.

convolve: x and the result are [rows, channels]; weight is [channels, width]. SiLU follows.
scan: q, k are [rows, key heads, key dim] and are normalised here; v and the result are [rows, heads, dim];
decay (a logarithm) and beta are [rows, heads]; states are [sequences, heads, key dim, dim], in fp32.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.kernels.rows import Bounds, upload

CHUNK = 32
FLA_CHUNK = 64


class Fla:
    @staticmethod
    def convolve(x: Tensor, weight: Tensor, bounds: Bounds) -> Tensor:
        from fla.modules.causal_conv1d import causal_conv1d

        out, _ = causal_conv1d(x=x[None], weight=weight, activation="silu", **_sequences(bounds))
        return out.squeeze(0)  # the gradient of out[0] would be a copy

    @staticmethod
    def scan(
        q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, bounds: Bounds
    ) -> tuple[Tensor, Tensor]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        out, state = chunk_gated_delta_rule(
            q=q[None],
            k=k[None],
            v=v[None],
            g=decay[None],
            beta=beta[None],
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            disable_recompute=torch.is_grad_enabled(),  # only the backward pass differentiates, and at once
            **_sequences(bounds),
        )
        assert state is not None
        return out.squeeze(0), state


def _sequences(bounds: Bounds) -> dict[str, Any]:
    """Left to itself, fla would upload the chunks' indices with a copy that waits for the device."""
    return {"cu_seqlens": bounds.device, "cu_seqlens_cpu": bounds.host, "chunk_indices": bounds.chunks(FLA_CHUNK)}


class Reference:
    @staticmethod
    def convolve(x: Tensor, weight: Tensor, bounds: Bounds) -> Tensor:
        gap = weight.shape[1] - 1  # zero rows that keep the sequences apart
        sequence = np.repeat(np.arange(len(bounds.lengths)), bounds.lengths)
        rows = upload(np.arange(len(x)) + gap * sequence, x.device)
        spaced = x.new_zeros(len(x) + gap * len(bounds.lengths), x.shape[1]).index_copy_(0, rows + gap, x)
        out = F.conv2d(spaced.T[None, :, None], weight[:, None, None], groups=len(weight))
        return F.silu(out[0, :, 0].T.index_select(0, rows))

    @staticmethod
    def scan(
        q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, bounds: Bounds
    ) -> tuple[Tensor, Tensor]:
        """The chunked form. Chunks are stored by their place in their sequence, longest sequence first."""
        dtype, (heads, dim), key_dim = v.dtype, v.shape[1:], k.shape[2]
        rows, active, order = _chunk_rows(bounds, v.device)

        def chunked(x: Tensor) -> Tensor:
            """[rows, heads, ...] -> [chunks, heads, CHUNK, ...]. Zero padding leaves the state as it is."""
            padded = x.new_zeros(sum(active) * CHUNK, *x.shape[1:]).index_copy_(0, rows, x)
            return (
                padded.unflatten(0, (-1, CHUNK))
                .transpose(1, 2)
                .to(torch.float32, memory_format=torch.contiguous_format)
            )

        q, k, v, decay, beta = map(chunked, (q, k, v, decay[..., None], beta[..., None]))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        q = q * key_dim**-0.5
        qk, kk = q @ k.mT, k @ k.mT
        q, k, qk, kk = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k, qk, kk))

        decay = decay.cumsum(2)
        between = (decay - decay.mT).tril().exp().tril()
        identity = torch.eye(CHUNK, device=v.device)
        solve = torch.linalg.solve_triangular(beta * kk * between, identity, upper=False, unitriangular=True)
        solve = solve * beta.mT
        total = decay[:, :, -1:]
        parts = (q, k, v, solve, qk * between, decay.exp(), (total - decay).exp(), total.exp())

        state = v.new_zeros(len(order), heads, key_dim, dim) if state is None else state[order]
        outs, finals = [], []
        for q, k, v, solve, scores, since, until, whole in zip(*(x.split(active) for x in parts), strict=True):
            if len(q) < len(state):
                state, finished = state.split([len(q), len(state) - len(q)])
                finals.append(finished)
            update = solve @ (v - since * (k @ state))
            outs.append(since * (q @ state) + scores @ update)
            state = whole * state + k.mT @ (until * update)
        out = torch.cat(outs).to(dtype).transpose(1, 2).flatten(0, 1).index_select(0, rows)
        return out, torch.cat([state, *reversed(finals)])[order.argsort()]


def _chunk_rows(bounds: Bounds, device: torch.device) -> tuple[Tensor, list[int], Tensor]:
    """Each row's place among the chunks; how many sequences have an n-th chunk; sequences by length."""
    lengths = np.array(bounds.lengths)
    order = (-lengths).argsort(kind="stable")
    active = (lengths > np.arange(0, bounds.longest, CHUNK)[:, None]).sum(1)
    position = np.concatenate([np.arange(length) for length in lengths])
    chunk = (active.cumsum() - active)[position // CHUNK] + np.repeat(order.argsort(), lengths)
    return upload(chunk * CHUNK + position % CHUNK, device), active.tolist(), upload(order, device)
