"""Target log-probabilities from hidden states, a chunk of logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = {"cuda": 2**27, "cpu": 2**24}  # logits held at a time
Softmax = Callable[[Tensor, Tensor, float | None, bool], tuple[Tensor, Tensor | None]]


def chunk_rows(vocabulary: int, device: str) -> int:
    return max(64, CHUNK_LOGITS[device] // vocabulary // 64 * 64)


def label_softmax(logits: Tensor, labels: Tensor, cap: float | None, slope: bool) -> tuple[Tensor, Tensor | None]:
    """The labels' log-probabilities, [rows], and if asked their gradient by the logits, [rows, vocabulary]."""
    scores = logits.float() if cap is None else torch.tanh(logits.float() / cap) * cap
    total, at = scores.logsumexp(-1, keepdim=True), labels[:, None]
    chosen = scores.gather(1, at)
    if not slope:
        return (chosen - total)[:, 0], None

    def by_logits(by_scores: Tensor, scores: Tensor) -> Tensor:
        return (by_scores if cap is None else by_scores * (1 - (scores / cap).square())).to(logits.dtype)

    gradient = by_logits((scores - total).exp_().neg_(), scores)
    return (chosen - total)[:, 0], gradient.scatter_(1, at, by_logits(-(chosen - total).expm1(), chosen))


@dataclass(frozen=True)
class Scoring:
    labels: Tensor  # [targets]
    row_ids: Tensor | None = None  # [tokens], the rows of the weight that trained rows replace
    cap: float | None = None
    softmax: Softmax = label_softmax

    def chunks(
        self, hidden: Tensor, weight: Tensor, rows: Tensor | None, slope: bool
    ) -> Iterator[tuple[slice, Tensor, Any]]:
        size = chunk_rows(len(weight), hidden.device.type)
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            logits = hidden[part] @ weight.T
            if rows is not None:
                logits[:, self.row_ids] = hidden[part] @ rows.T
            yield part, *self.softmax(logits, self.labels[part], self.cap, slope)


def target_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor | None, scoring: Scoring) -> Tensor:
    """hidden: [targets, width]. weight: [vocabulary, width]. rows: [tokens, width]. Returns [targets], in fp32."""
    if not torch.is_grad_enabled():
        return torch.cat([picked for _, picked, _ in scoring.chunks(hidden, weight, rows, False)])
    if weight.requires_grad:
        return _TrainedHead.apply(hidden, weight, scoring)
    return _FrozenHead.apply(hidden, weight, rows, scoring)


class _FrozenHead(torch.autograd.Function):
    """Two products: a target's gradient is one vector, which the forward chunk can already produce."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor | None, scoring: Scoring) -> Tensor:
        out, direction = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        row_slopes = []
        for part, picked, slope in scoring.chunks(hidden, weight, rows, True):
            out[part] = picked
            torch.mm(slope, weight, out=direction[part])
            if rows is not None:
                row_slopes.append(slope[:, scoring.row_ids])
                direction[part].addmm_(row_slopes[-1], rows - weight[scoring.row_ids])
        ctx.save_for_backward(direction, *([torch.cat(row_slopes), hidden] if row_slopes else []))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        direction, *for_rows = ctx.saved_tensors
        by_rows = (grad[:, None] * for_rows[0]).to(direction.dtype).T @ for_rows[1] if for_rows else None
        return (grad[:, None] * direction).to(direction.dtype), None, by_rows, None


class _TrainedHead(torch.autograd.Function):
    """The weight's gradient needs each target's own weight, so the backward pass forms the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, scoring: Scoring) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.scoring = scoring
        return target_logprobs(hidden, weight, None, scoring)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for part, _, slope in ctx.scoring.chunks(hidden, weight, None, True):
            by_hidden[part] = grad[part, None] * (slope @ weight)
            by_weight += slope.T @ (grad[part, None] * hidden[part]).to(hidden.dtype)
        return by_hidden, by_weight.to(weight.dtype), None
