"""Chats and documents to tokens, a batch at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.chat import BadRow, Chat
from trainer.data.render.chat_template import Templated
from trainer.data.render.options import RenderOptions
from trainer.data.render.role_colon import RoleColon
from trainer.data.render.tokenizing import Batch, Encoder, Span, check_unicode
from trainer.data.render.turns import Draft, Turn
from trainer.errors import UserError
from trainer.packing.forest import common_prefix


class _Queued(NamedTuple):
    """A draft whose texts wait in a batch."""

    context: Span
    target: Span
    stop: list[int]
    thinking: bool
    seen: Span


class Renderer:
    """Renders under one tokenizer (a Transformers fast one) and one set of options.

    `eos_ids` are the stop ids of the model's generation config.
    """

    def __init__(self, tokenizer: Any, options: RenderOptions, eos_ids: Sequence[int] = ()) -> None:
        self._tokenizer, self.options, self._eos_ids = tokenizer, options, eos_ids
        self._format = (
            RoleColon(tokenizer, options)
            if options.renderer == "role_colon"
            else Templated(tokenizer, options, eos_ids)
        )
        self._encoder = Encoder(tokenizer, self._format.sample)
        self.stop_token_ids: list[int] = self._format.stop_token_ids  # the tokens that end trained turns
        self.stop_strings: list[str] = self._format.stop_strings
        self.template: str = self._format.template  # to export, so that serving matches training
        self.uses_date: bool = self._format.uses_date
        self.default_thinking: bool | None = self._format.default_thinking  # None: there is no switch

    def read(self, chat: Chat) -> Chat:
        """The chat with its tools, calls and system prompt where the template finds them, or a refusal."""
        return chat if self.options.legacy_reading else self._format.read(chat)

    def render(self, chats: Sequence[Chat]) -> list[list[Turn] | BadRow]:
        """For each chat, its trained turns in order, or why it cannot be trained."""
        batch = Batch(self._encoder)
        queued: list[list[_Queued] | BadRow] = []
        for chat in chats:
            try:
                queued.append([_queue(batch, draft) for draft in self._format.drafts(chat)])
            except BadRow as error:
                queued.append(BadRow(str(error)))  # with no traceback to keep the batch alive
        batch.run()
        return [row if isinstance(row, BadRow) else self._turns(batch, row) for row in queued]

    def text(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """Plain documents, each with one BOS if the tokenizer adds one, and one EOS."""
        if not texts:
            return []
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        if eos is None and not self._eos_ids:
            raise UserError("The model has no end-of-text token to end documents with. Set its tokenizer's eos_token.")
        start = [bos] if self._tokenizer.encode("a")[:1] == [bos] else []
        end = [self._eos_ids[0] if eos is None else eos]
        for text in texts:
            check_unicode(text)
        documents = []
        for ids in self._encoder.encode(list(texts)):
            head, tail = start * (ids[:1].tolist() != start), end * (ids[-1:].tolist() != end)
            documents.append(np.concatenate([np.array(head, np.int32), ids, np.array(tail, np.int32)]))
        return documents

    def _turns(self, batch: Batch, drafts: list[_Queued]) -> list[Turn]:
        turns = []
        for draft in drafts:
            context = batch.arrays(draft.context)
            tokens = np.concatenate([*context, *batch.arrays(draft.target), np.array(draft.stop, np.int32)])
            start = sum(map(len, context))
            if self.options.train_on == "all":
                start = min(start, _shared_length(tokens, batch.arrays(draft.seen)))
            trained = np.zeros(len(tokens), np.bool_)
            trained[max(start, 1) :] = True
            if draft.target or trained.any():
                turns.append(Turn(tokens, trained, draft.thinking))
        return turns


def _queue(batch: Batch, draft: Draft) -> _Queued:
    target = batch.add(draft.target, before=draft.context[-1])
    return _Queued(batch.add(draft.context), target, draft.stop, draft.thinking, batch.add(draft.seen))


def _shared_length(tokens: NDArray[np.int32], pieces: list[NDArray[np.int32]]) -> int:
    """How many tokens at the start are those of `pieces`."""
    return common_prefix(np.concatenate(pieces), tokens) if pieces else 0
