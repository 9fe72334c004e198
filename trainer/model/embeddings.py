"""Tokens that the base model never learned: finding them, and giving their rows a start that can be trained."""

import logging
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config import Config
from trainer.data.split import Split
from trainer.data.tokenizer import load_tokenizer
from trainer.errors import UserError
from trainer.model.skeleton import build_skeleton, read_text_config
from trainer.model.token_rows import has_plain_rows
from trainer.model.weights import BaseWeights, Weights

log = logging.getLogger(__name__)

SAMPLED_ROWS = 1024
BLOCK_ROWS = 1024  # of a matrix, and
BLOCK_TOKENS = 2**22  # of the data, that are held at a time
# Rows are alike within this share of a typical row's distance from the mean. The end-of-turn row of SmolLM2-135M
# is 0.02 from its neighbours before chat tuning, and 0.2 after.
ALIKE = 0.08
ZERO = 1e-4  # of the same distance: weight decay leaves an unused row tiny, but not exactly zero


class Table:
    """The embeddings or the head of a checkpoint, by rows."""

    def __init__(self, base: Weights, lm: Any, module: Any) -> None:
        self.base, (self.size, self.width) = base, module.weight.shape
        self.name = next(name for name, parameter in lm.named_parameters() if parameter is module.weight)

    def rows(self, start: int, stop: int) -> Tensor:
        start, stop = min(max(start, 0), self.size), min(stop, self.size)
        return self.base.read(self.name, start * self.width, stop * self.width).view(-1, self.width).float()

    @cached_property
    def spread(self) -> tuple[Tensor, float]:
        """The mean row, and a typical row's distance from it."""
        starts = range(0, self.size, max(16, self.size * 16 // SAMPLED_ROWS))
        sample = torch.cat([self.rows(start, start + 16) for start in starts]).double()
        mean = sample.nanmean(0)
        return mean.float(), float((sample - mean).norm(dim=1).nanmedian())

    def indistinct(self, tokens: Collection[int]) -> set[int]:
        """Those whose row is like zero, like the mean, or like a neighbour's or one at the vocabulary's end."""
        (mean, typical), found = self.spread, set()
        for token in tokens:
            near = [(token - 32, token), (token + 1, token + 33), (max(self.size - 32, token + 1), self.size)]
            others = torch.cat([*(self.rows(*each) for each in near), mean[None], 0 * mean[None]])
            if ((others - self.rows(token, token + 1)).norm(dim=1) < ALIKE * typical).any():
                found.add(token)
        return found

    def zero(self, tokens: set[int]) -> set[int]:
        found: set[int] = set()
        for start in {token - token % BLOCK_ROWS for token in tokens}:
            small = self.rows(start, start + BLOCK_ROWS).norm(dim=1) <= ZERO * self.spread[1]
            found.update((start + small.nonzero().flatten()).tolist())
        return found & tokens

    def not_finite(self) -> set[int]:
        finite = [self.rows(start, start + BLOCK_ROWS).isfinite().all(1) for start in range(0, self.size, BLOCK_ROWS)]
        return set((~torch.cat(finite)).nonzero().flatten().tolist())

    def new_row(self, token: int) -> Tensor:
        """Drawn around the mean, so that such tokens differ from each other. It depends on the token alone."""
        mean, typical = self.spread
        noise = torch.randn(self.width, generator=torch.Generator().manual_seed(token))
        return mean + noise * typical / self.width**0.5


class ResetRows:
    """The base weights, with new values in these tokens' rows of the input embeddings."""

    def __init__(self, base: Weights, lm: Any, tokens: list[int]) -> None:
        self._base, self._table = base, Table(base, lm, lm.get_input_embeddings())
        if max(tokens) >= self._table.size:
            raise UserError(f"adapter.reset_ids={tokens} must be ids below the vocabulary's {self._table.size}.")
        self._rows = {token * self._table.width: self._table.new_row(token) for token in tokens}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self._base.read(name, start, stop)
        for first, row in self._rows.items() if name == self._table.name else ():
            low, high = max(first, start), min(first + len(row), stop)
            if low < high:
                values = values.slice_scatter(row[low - first : high - first].to(values), 0, low - start, high - start)
        return values


def settle_embeddings(config: Config, folder: Path, stop_token_ids: Sequence[int], data: Split | None = None) -> None:
    """Resolve `adapter.embeddings=auto` and `adapter.reset_ids` in place, for training on `data`.

    An untrained row of the head is as good as equal to other unused rows, so no change to the decoder could single
    it out. A zero input row keeps the hidden state at zero, where every norm multiplies the gradient by
    eps ** -0.5 until it overflows.
    """
    adapter, added = config.adapter, config.data.add_tokens
    lm = build_skeleton(read_text_config(folder, config.model.overrides), torch.bfloat16)
    base = BaseWeights(folder, lm)
    embeddings, head = (Table(base, lm, each) for each in (lm.get_input_embeddings(), lm.get_output_embeddings()))
    special, used, targets, first = _tokens_in(data, embeddings.size)
    untied = adapter.trains_every_row and data is not None and embeddings.name != head.name
    if untied and (broken := sorted(embeddings.not_finite() - used - {*adapter.reset_ids})):
        adapter.reset_ids = sorted([*adapter.reset_ids, *broken])
        log.info("The input embeddings of the unused tokens %s are not finite, so they get new values.", broken)
    zero = embeddings.zero(special | first)
    if adapter.name != "none" and adapter.embeddings == "auto":
        untrained = zero | head.indistinct({*stop_token_ids, *(special & targets)})
        untrained.update(load_tokenizer(folder, added).convert_tokens_to_ids(added) if added else ())
        if untrained:
            log.info("The base model never learned the tokens %s, so their embeddings are trained.", sorted(untrained))
            if has_plain_rows(lm):
                adapter.token_ids = sorted({*adapter.token_ids, *untrained})
            else:
                adapter.embeddings = "all"
    frozen = set() if adapter.trains_every_row else {*zero, *adapter.reset_ids} - {*adapter.token_ids}
    if stuck := sorted(frozen & {*first, *adapter.reset_ids}):
        raise UserError(
            f"The embeddings of the tokens {stuck} are frozen, but must be trained: they are "
            f"{'zero, and samples begin with them' if zero.issuperset(stuck) else 'in adapter.reset_ids'}. "
            f"Set 'adapter.token_ids={sorted({*adapter.token_ids, *stuck})}'."
        )
    if reset := sorted(zero - frozen - {*adapter.reset_ids}):
        adapter.reset_ids = sorted([*adapter.reset_ids, *reset])
        log.info("The input embeddings of the tokens %s are zero, so they start from new values.", reset)


def _tokens_in(data: Split | None, size: int) -> tuple[set[int], set[int], set[int], set[int]]:
    """The special tokens that occur, all that occur, those that are targets, and those that begin a sample."""
    special, (used, targets, first) = set(), np.zeros((3, size), bool)
    for store in (part.store for part in (data.parts if data else ())):
        special.update(store.about["special_ids"])
        first[store.tokens[np.cumsum(store.lengths, dtype=np.int64) - store.lengths]] = True
        for start in range(0, len(store.tokens), BLOCK_TOKENS):
            tokens = store.tokens[start : start + BLOCK_TOKENS]
            used[tokens] = targets[tokens[store.trained[start : start + BLOCK_TOKENS]]] = True
    occurring, as_targets, at_start = ({*np.flatnonzero(each).tolist()} for each in (used, targets, first))
    return special & occurring, occurring, as_targets, at_start
