"""FlashAttention-3's and -4's forward and backward halves: their signatures, over dense attention.

The first two have the signatures of kernels-community/flash-attn3 at v1. The last two have the arguments that we
use of flash-attn-4's; tests/cuda calls the real ones.
"""

import itertools

import torch


def dense(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, left, right):
    """Query i of m is aligned with key i + n - m of n. A side of the window that is negative is unlimited."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and cu_seqlens_k.diff().max() <= max_seqlen_k
    scale, right = scale or q.shape[-1] ** -0.5, 0 if causal else right
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outs, lses = [], []
    for (a, b), (c, d) in zip(*(itertools.pairwise(cu.tolist()) for cu in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        ahead = torch.arange(d - c) - (torch.arange(b - a)[:, None] + (d - c) - (b - a))
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]).mul(scale).masked_fill(hidden, -torch.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


def gradients(dout, q, k, v, out, lse, *options):
    again, pull_back = torch.func.vjp(lambda *qkv: dense(*qkv, *options), q, k, v)
    torch.testing.assert_close((out, lse), again)
    return pull_back((dout, torch.zeros_like(lse)))


# fmt: off
def _flash_attn_forward(
    q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None, cu_seqlens_k_new=None,
    seqused_q=None, seqused_k=None, max_seqlen_q=None, max_seqlen_k=None, page_table=None, kv_batch_idx=None,
    leftpad_k=None, rotary_cos=None, rotary_sin=None, seqlens_rotary=None, q_descale=None, k_descale=None,
    v_descale=None, softmax_scale=None, causal=False, window_size_left=-1, window_size_right=-1, attention_chunk=0,
    softcap=0.0, rotary_interleaved=True, scheduler_metadata=None, num_splits=1, pack_gqa=None, sm_margin=0,
):
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return *dense(q, k, v, *sizes, softmax_scale, causal, window_size_left, window_size_right), None, None


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
    max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
    window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False, sm_margin=0,
):
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = softmax_scale, is_causal, window_size_left, window_size_right
    for target, grad in zip((dq, dk, dv), gradients(dout, q, k, v, out, softmax_lse, *sizes, *options), strict=True):
        target.copy_(grad)


def _flash_attn_fwd(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
    window_size_left=-1, window_size_right=-1, return_lse=False,
):
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = dense(q, k, v, *sizes, softmax_scale, causal, window_size_left, window_size_right)
    return out, lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None,
    causal=False, window_size_left=-1, window_size_right=-1,
):
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return gradients(dout, q, k, v, out, lse, *sizes, softmax_scale, causal, window_size_left, window_size_right)
# fmt: on
