"""Embeddings that are trained beside LoRA: all of them, or only some tokens' rows."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config import Config
from trainer.config.schema import AdapterConfig
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import UserError
from trainer.model.families import why_unpacked
from trainer.model.scorer import Scorer
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.weights import BaseWeights

log = logging.getLogger(__name__)

SAMPLED_ROWS = 1024
# Rows are alike within this share of a typical row's distance from the mean. The end-of-turn row of SmolLM2-135M
# is 0.02 from its neighbours before chat tuning, and 0.2 after.
ALIKE = 0.08


class RowsEmbedding(nn.Module):
    """A frozen embedding in which `token_rows` replaces the rows at `token_ids`."""

    token_ids: Tensor

    def __init__(self, stock: Any, token_ids: list[int]) -> None:
        super().__init__()
        self.weight = stock.weight
        self.token_rows = nn.Parameter(stock.weight.new_empty(len(token_ids), stock.weight.shape[1]))
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.scale = getattr(stock, "embed_scale", torch.ones(())).item()  # Gemma's

    def forward(self, tokens: Tensor) -> Tensor:
        matches = tokens[..., None] == self.token_ids
        trained = matches.to(self.token_rows.dtype) @ self.token_rows
        return torch.where(matches.any(-1, keepdim=True), trained, F.embedding(tokens, self.weight)) * self.scale


def train_embeddings(scorer: Scorer, adapter: AdapterConfig) -> None:
    stock, head = scorer.lm.get_input_embeddings(), scorer.lm.get_output_embeddings()
    if adapter.embeddings == "all":
        stock.weight.requires_grad = head.weight.requires_grad = True
    if not (ids := adapter.token_ids):
        return
    if scorer.unpacked:
        raise UserError("adapter.token_ids works with the packed model families only. Use adapter.embeddings=all.")
    if max(ids) >= len(stock.weight) or len(set(ids)) < len(ids):
        raise UserError(f"adapter.token_ids={ids} must be different ids below the vocabulary's {len(stock.weight)}.")
    embedding = RowsEmbedding(stock, ids)
    scorer.lm.set_input_embeddings(embedding)
    head.token_ids = torch.tensor(ids)
    tied = head.weight is stock.weight
    head.token_rows = embedding.token_rows if tied else nn.Parameter(torch.empty_like(embedding.token_rows))


def settle_embeddings(config: Config, folder: Path, stop_token_ids: Sequence[int]) -> None:
    """Resolve `adapter.embeddings=auto`, in place: train the rows of added tokens and of untrained stop tokens.

    Such a row is as good as equal to other unused rows, so no change to the decoder could single it out.
    """
    adapter, added = config.adapter, config.data.add_tokens
    if adapter.name == "none" or adapter.embeddings != "auto":
        return
    lm = build_skeleton(read_text_config(folder, config.model.overrides), torch.bfloat16)
    untrained = untrained_rows(BaseWeights(folder, lm), stop_token_ids)
    if added:
        untrained += load_tokenizer(folder, added).convert_tokens_to_ids(added)
    if not untrained:
        return
    if why_unpacked(lm.config):
        adapter.embeddings = "all"
    else:
        adapter.token_ids = sorted({*adapter.token_ids, *untrained})
    log.info("The base model never learned the tokens %s, so their embeddings are trained too.", untrained)


def untrained_rows(base: BaseWeights, token_ids: Sequence[int]) -> list[int]:
    """Those whose output row is like zero, like the mean, or like a neighbour's or one at the vocabulary's end."""
    weight = base.lm.get_output_embeddings().weight
    name = next(name for name, parameter in base.lm.named_parameters() if parameter is weight)
    size, width = weight.shape

    def rows(start: int, stop: int) -> Tensor:
        start, stop = max(start, 0), min(stop, size)
        return base.read(name, start * width, stop * width).view(-1, width).float()

    sample = torch.cat([rows(start, start + 16) for start in range(0, size, max(16, size * 16 // SAMPLED_ROWS))])
    mean = sample.mean(0, keepdim=True)
    typical = (sample - mean).norm(dim=1).median()
    untrained = []
    for token in token_ids:
        near = [rows(token - 32, token), rows(token + 1, token + 33), rows(max(size - 32, token + 1), size)]
        distances = (torch.cat([*near, mean, 0 * mean]) - rows(token, token + 1)).norm(dim=1)
        if distances.min() < ALIKE * typical:
            untrained.append(token)
    return untrained
