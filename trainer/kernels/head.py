"""Target log-probabilities from hidden states, a chunk of logits at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}  # logits held at a time
Softmax = Callable[[Tensor, Tensor, float | None, bool], tuple[Tensor, Tensor | None]]


def chunk_rows(vocabulary: int, device: str) -> int:
    return max(64, CHUNK_LOGITS[device] // vocabulary // 64 * 64)


def label_softmax(logits: Tensor, labels: Tensor, cap: float | None, slope: bool) -> tuple[Tensor, Tensor | None]:
    """The labels' log-probabilities, [rows], and if asked their gradient by the logits, [rows, vocabulary]."""
    scores = logits.float() if cap is None else torch.tanh(logits.float() / cap) * cap
    logprobs = scores.log_softmax(-1)
    picked = logprobs.gather(1, labels[:, None])[:, 0]
    if not slope:
        return picked, None
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = is_label.float() - logprobs.exp()
    if cap is not None:
        gradient = gradient * (1 - (scores / cap).square())
    return picked, gradient.to(logits.dtype)


def target_logprobs(
    hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None, softmax: Softmax = label_softmax
) -> Tensor:
    """hidden: [targets, width]. weight: [vocabulary, width]. labels and the fp32 result: [targets]."""
    if not torch.is_grad_enabled():
        return torch.cat([picked for _, picked, _ in _chunks(hidden, weight, labels, cap, softmax, False)])
    return (_TrainedHead if weight.requires_grad else _FrozenHead).apply(hidden, weight, labels, cap, softmax)


def _chunks(
    hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None, softmax: Softmax, slope: bool
) -> Iterator[tuple[slice, Tensor, Any]]:
    size = chunk_rows(len(weight), hidden.device.type)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, *softmax(hidden[rows] @ weight.T, labels[rows], cap, slope)


class _FrozenHead(torch.autograd.Function):
    """Two products: a target's gradient is one vector, which the forward chunk can already produce."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None, softmax: Softmax
    ) -> Tensor:
        out, direction = hidden.new_empty(len(hidden), dtype=torch.float32), torch.empty_like(hidden)
        for rows, picked, slope in _chunks(hidden, weight, labels, cap, softmax, True):
            out[rows] = picked
            torch.mm(slope, weight, out=direction[rows])
        ctx.save_for_backward(direction)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (direction,) = ctx.saved_tensors
        return (grad[:, None] * direction).to(direction.dtype), None, None, None, None


class _TrainedHead(torch.autograd.Function):
    """The weight's gradient needs each target's own weight, so the backward pass forms the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None, softmax: Softmax
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.options = cap, softmax
        return target_logprobs(hidden, weight, labels, cap, softmax)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        cap, softmax = ctx.options
        by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows, _, slope in _chunks(hidden, weight, labels, cap, softmax, True):
            by_hidden[rows] = grad[rows, None] * (slope @ weight)
            by_weight += slope.T @ (grad[rows, None] * hidden[rows]).to(hidden.dtype)
        return by_hidden, by_weight.to(weight.dtype), None, None, None
