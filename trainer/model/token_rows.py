"""Embeddings that are trained beside LoRA: all of them, or only some tokens' rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.schema import AdapterConfig
from trainer.errors import UserError
from trainer.model.scorer import Scorer


class RowsEmbedding(nn.Module):
    """A frozen embedding in which `token_rows` replaces the rows at `token_ids`."""

    token_ids: Tensor

    def __init__(self, stock: Any, token_ids: list[int]) -> None:
        super().__init__()
        self.weight = stock.weight
        self.token_rows = nn.Parameter(stock.weight.new_empty(len(token_ids), stock.weight.shape[1]))
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.scale = float(getattr(stock, "embed_scale", 1.0))  # Gemma's

    def forward(self, tokens: Tensor) -> Tensor:
        matches = tokens[..., None] == self.token_ids
        trained = matches.to(self.token_rows.dtype) @ self.token_rows
        return torch.where(matches.any(-1, keepdim=True), trained, F.embedding(tokens, self.weight)) * self.scale


class RowsHead(nn.Module):
    """The same for an unpacked model's output layer."""

    token_ids: Tensor
    token_rows: nn.Parameter

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self.register_buffer("token_ids", None, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        trained = F.linear(hidden, self.token_rows, None if self.bias is None else self.bias[self.token_ids])
        logits = F.linear(hidden.flatten(0, -2), self.weight, self.bias)
        return logits.index_copy_(1, self.token_ids, trained.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


def has_plain_rows(lm: Any) -> bool:
    """Whether the embeddings only look rows up and scale them, and the head only multiplies by its own."""
    stock, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    return (type(stock) is nn.Embedding or hasattr(stock, "embed_scale")) and (
        type(head) is nn.Linear and head.weight.shape == stock.weight.shape
    )


def train_embeddings(scorer: Scorer, adapter: AdapterConfig) -> None:
    lm = scorer.lm
    stock, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    if adapter.embeddings == "all":
        stock.weight.requires_grad = head.weight.requires_grad = True
    if not (ids := adapter.token_ids):
        return
    if max(ids) >= len(stock.weight) or len(set(ids)) < len(ids):
        raise UserError(f"adapter.token_ids={ids} must be different ids below the vocabulary's {len(stock.weight)}.")
    if not scorer.packs:
        if not has_plain_rows(lm):
            raise UserError(
                "This model's embeddings are more than a table, so single rows cannot be trained. "
                "Use adapter.embeddings=all in place of adapter.token_ids."
            )
        name = next(name for name, module in lm.named_modules() if module is head)
        lm.set_submodule(name, head := RowsHead(head))
    embedding = RowsEmbedding(stock, ids)
    lm.set_input_embeddings(embedding)
    head.token_ids = torch.tensor(ids)
    tied = head.weight is stock.weight
    head.token_rows = embedding.token_rows if tied else nn.Parameter(torch.empty_like(embedding.token_rows))
