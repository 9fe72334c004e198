"""Target log-probabilities from hidden states, a block of logits at a time.

A target's gradient by its hidden state is one vector, which the forward pass can already produce. So a frozen head
takes two products. A trained one forms its logits again, once each target's own weight is known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.kernels.rows import Sum

BLOCK_LOGITS = {"cuda": (4096, 32768), "cpu": (2048, 2048)}  # targets and words; a CPU's block stays in its cache
Exponentials = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor, Tensor]]


def exponentials(logits: Tensor, floor: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """logits: [targets, words]. floor: [targets].

    Returns exp(score - top) times the cap's derivative; top, the highest score or the floor; and the sum of
    exp(score - top).
    """
    scores = _capped(logits.float(), cap)
    top = torch.maximum(scores.amax(1), floor)
    weights = (scores - top[:, None]).exp_()
    return _by_logits(weights, scores, cap).to(logits.dtype), top, weights.sum(1)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _by_logits(by_scores: Tensor, scores: Tensor, cap: float | None) -> Tensor:
    return by_scores if cap is None else by_scores * (1 - (scores / cap).square())


@dataclass(frozen=True)
class Scoring:
    labels: Tensor  # [targets]
    row_ids: Tensor | None = None  # [tokens], the rows of the weight that trained rows replace
    cap: float | None = None
    exponentials: Exponentials = exponentials


def target_logprobs(hidden: Tensor, weight: Tensor, rows: Tensor | None, scoring: Scoring) -> Tensor:
    """hidden: [targets, width]. weight: [vocabulary, width]. rows: [tokens, width]. Returns [targets], in fp32."""
    return _Head.apply(hidden, weight, rows, scoring, torch.is_grad_enabled())


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor | None, scoring: Scoring, train: bool) -> Tensor:
        height, _ = BLOCK_LOGITS[hidden.device.type]
        parts = zip(hidden.split(height), scoring.labels.split(height), strict=True)
        scored = [_score(part, labels, weight, rows, scoring, train) for part, labels in parts]
        logprobs, *kept = map(torch.cat, zip(*scored, strict=True))
        if train:
            trained = weight if weight.requires_grad else rows
            ctx.save_for_backward(*kept, *(() if trained is None else (hidden, trained)))
            ctx.scoring = scoring
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        direction, total, own, *for_weight = ctx.saved_tensors
        by_hidden = (grad[:, None] * direction).to(direction.dtype)
        if not for_weight:
            return by_hidden, None, None, None, None
        (hidden, trained), scoring = for_weight, ctx.scoring
        labels = scoring.labels if scoring.row_ids is None else _find(scoring.labels, scoring.row_ids)
        weighted, by_trained = (-grad[:, None] * hidden).to(hidden.dtype), torch.empty_like(trained)
        height, words = BLOCK_LOGITS[hidden.device.type]
        for start in range(0, len(trained), words):
            slab, summed = trained[start : start + words], Sum()
            for at in (slice(first, first + height) for first in range(0, len(hidden), height)):
                gradient, _, _ = scoring.exponentials(hidden[at] @ slab.T, total[at].clone(), scoring.cap)
                summed.add(_put(gradient, labels[at] - start, -own[at]).T @ weighted[at])
            by_trained[start : start + words] = summed.value
        return by_hidden, *((by_trained, None) if scoring.row_ids is None else (None, by_trained)), None, None


def _score(
    hidden: Tensor, labels: Tensor, weight: Tensor, rows: Tensor | None, scoring: Scoring, train: bool
) -> tuple[Tensor, ...]:
    """Log-probabilities. To train, also their gradient by `hidden`, the log-sum, and that by the label's logit."""
    _, words = BLOCK_LOGITS[hidden.device.type]
    chosen, total = hidden.new_zeros(len(hidden)), hidden.new_zeros(len(hidden), dtype=torch.float32)
    top = torch.full_like(total, -torch.inf)
    others = torch.zeros_like(hidden, dtype=torch.float32) if train else None
    for start in range(0, len(weight), words):
        slab, places = weight[start : start + words], labels - start
        if rows is not None and scoring.row_ids is not None:
            slab = _replace(slab, scoring.row_ids - start, rows)
        logits = hidden @ slab.T
        chosen = torch.where(places >= 0, logits.gather(1, places.clamp(0, len(slab) - 1)[:, None])[:, 0], chosen)
        weights, higher, more = scoring.exponentials(logits, top, scoring.cap)
        fading, top = (top - higher).exp_(), higher
        total = more.addcmul_(total, fading)
        if others is not None:  # without the label: in bf16, a probability near 1 would cancel to nothing
            others.mul_(fading[:, None]).add_(_put(weights, places, 0.0) @ slab)
        del logits, weights

    score = _capped(chosen.float(), scoring.cap)
    logprobs = score - top - total.log()
    if others is None:
        return (logprobs,)
    own, label_rows = _by_logits(-logprobs.expm1(), score, scoring.cap), weight[labels]
    if rows is not None and scoring.row_ids is not None:
        found = _find(labels, scoring.row_ids)
        label_rows = torch.where(found[:, None] >= 0, rows[found], label_rows)
    direction = others.div_(-total[:, None]).addcmul_(own[:, None], label_rows).to(hidden.dtype)
    return logprobs, direction, top + total.log(), own


def _put(block: Tensor, places: Tensor, values: Tensor | float) -> Tensor:
    """Write each row's value at its place, in the rows where that is inside the block."""
    at = places.clamp(0, block.shape[1] - 1)
    new = torch.where(at == places, values, block.gather(1, at[:, None])[:, 0])
    return block.scatter_(1, at[:, None], new.to(block.dtype)[:, None])


def _replace(slab: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """A copy with `rows` at their places. Those outside land in a spare row, so the host need not know which."""
    inside = (places >= 0) & (places < len(slab))
    return torch.cat([slab, slab[:1]]).index_copy_(0, torch.where(inside, places, len(slab)), rows)[:-1]


def _find(labels: Tensor, ids: Tensor) -> Tensor:
    """Each label's index among `ids`, or -1."""
    matches, index = (labels[:, None] == ids).max(1)
    return torch.where(matches, index, -1)
