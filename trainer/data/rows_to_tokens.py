"""A run of rows -> a block of the store. This is the work that is spread over the cores."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from trainer.data.chat import BadRow, Chat, Unread
from trainer.data.read.columns import RowLayouts, plain
from trainer.data.read.files import Ambiguous, Raw, parse_row
from trainer.data.read.shapes import Content, convert
from trainer.data.render import Renderer, Turn, merge_turns
from trainer.data.sample import Sample
from trainer.data.store import ARRAYS, Block
from trainer.data.summary import IGNORED, UNDEFINED
from trainer.data.tokenizer import ModelFacts

_WRITTEN_CALL = re.compile(r"""<tool_call>\s*(?:\{\s*["']name["']:\s*["']|<function=)([\w.-]+)""")

Dropped = list[tuple[int, int]]  # the length and the targets of each over-long turn or pair


@dataclass(frozen=True)
class Chunk:
    file: int  # its place among the source's files
    table: bool  # from a CSV or TSV file
    rows: list[tuple[int, Raw]]


@dataclass(frozen=True)
class Draft:
    """A record on its way to the store."""

    prompt: int
    samples: list[Sample]
    modes: list[bool] = field(default_factory=list)  # each kept turn's thinking mode
    lost_turns: int = 0


@dataclass(frozen=True)
class Encoder:
    renderer: Renderer
    layouts: RowLayouts
    pairs: bool
    max_length: int
    model: ModelFacts

    def __call__(self, chunk: Chunk) -> Block:
        block = Block({}, [], Counter(rows=len(chunk.rows)))
        contents = self._convert(chunk, block)
        chats = [chat for _, each in contents if isinstance(each, list) for chat in each]
        rendered = iter(self.renderer.render(chats))
        texts = iter(self.renderer.text([each for _, each in contents if isinstance(each, str)]))
        records: list[tuple[int, Draft]] = []
        too_long: Dropped = []
        for line, content in contents:
            try:
                if isinstance(content, list):
                    drafts = self._chats(content[0], [next(rendered) for _ in content], too_long)
                    if undefined := _undefined_tools(content[0]):
                        block.counts.update(["undefined_tool_rows", *(UNDEFINED + name for name in undefined)])
                elif isinstance(content, str):
                    drafts = self._text(content, next(texts))
                else:
                    drafts = self._tokens(content, too_long)
                self._check_positions(drafts)
            except BadRow as error:
                block.bad.append((chunk.file, line, self._explain(error)))
                continue
            records += [(line, draft) for draft in drafts]
            block.counts["too_long_rows"] += not drafts
        block.bad.sort()
        block.counts["bad_rows"] = len(block.bad)
        block.arrays = _arrays(chunk.file, records, too_long)
        return block

    def _convert(self, chunk: Chunk, block: Block) -> list[tuple[int, Content]]:
        contents, legacy = [], self.renderer.options.legacy_reading
        for line, raw in chunk.rows:
            try:
                whole = parse_row(raw.args[1] if legacy and isinstance(raw, Ambiguous) else raw)
                row = self.layouts.without_ignored(whole)
                block.fields.update(IGNORED + plain(name) for name in whole.keys() - row.keys())
                layout = self.layouts.of(row)
                self._check_objective(layout.shape == "pair")
                content = convert(row, layout, chunk.table, legacy)
                contents.append(
                    (line, list(map(self.renderer.read, content)) if isinstance(content, list) else content)
                )
                block.fields.update(layout.columns)
                block.unused_columns.update(name for name in layout.unused if row[name] is not None)
            except BadRow as error:
                block.bad.append((chunk.file, line, self._explain(error)))
        return contents

    def _explain(self, error: BadRow) -> str:
        if not isinstance(error, Unread):
            return str(error)
        names = [*self.layouts.ignored, *map(plain, error.args[1:])]
        listed = ",".join(name if re.fullmatch(r"[\w.]+", name, re.ASCII) else repr(name) for name in names)
        return f"{error}, or ignore it with data.columns.ignore=[{listed}]"

    def _check_objective(self, pair: bool) -> None:
        if pair and not self.pairs:
            raise BadRow(
                "the row is a preference pair. Train with objective=dpo, "
                "or on the chosen answers alone with data.columns.completion=chosen"
            )
        if self.pairs and not pair:
            raise BadRow("objective=dpo needs preference pairs, and the row has no chosen and rejected columns")

    def _chats(self, chat: Chat, sides: list[list[Turn] | BadRow], too_long: Dropped) -> list[Draft]:
        turns: list[Turn] = []
        for side in sides:
            if isinstance(side, BadRow):
                raise side
            turns += side
        for turn in turns:
            self._check_vocabulary(turn.tokens)
        kept = [turn for turn in turns if len(turn.tokens) <= self.max_length]
        if self.pairs and len(kept) < len(turns):
            too_long.append((max(len(turn.tokens) for turn in turns), sum(map(_targets, turns))))
            return []
        too_long += [(len(t.tokens), _targets(t)) for t in turns if len(t.tokens) > self.max_length]
        if not kept:
            return []
        samples = [Sample(turn.tokens, turn.trained) for turn in kept] if self.pairs else merge_turns(kept)
        return [Draft(_prompt(chat), samples, [turn.thinking for turn in kept], len(turns) - len(kept))]

    def _text(self, text: str, tokens: NDArray[np.int32]) -> list[Draft]:
        """Pieces overlap by a token, so that every token but the text's first is a target once."""
        self._check_vocabulary(tokens)
        if len(tokens) < 2:
            raise BadRow("the text is too short to train on")
        prompt = xxhash.xxh3_64_intdigest(text.encode())
        size = min(self.max_length, self.model.context or self.max_length)
        pieces = [tokens[at : at + size] for at in range(0, len(tokens) - 1, size - 1)]
        return [Draft(prompt, [Sample(piece, np.arange(len(piece)) > 0)]) for piece in pieces]

    def _tokens(self, sample: Sample, too_long: Dropped) -> list[Draft]:
        self._check_vocabulary(sample.tokens)
        if len(sample.tokens) > self.max_length:
            too_long.append((len(sample.tokens), _targets(sample)))
            return []
        start = int(sample.trained.argmax())
        prompt = sample.tokens[:start] if start > 1 else sample.tokens
        return [Draft(xxhash.xxh3_64_intdigest(prompt.tobytes()), [sample])]

    def _check_positions(self, drafts: list[Draft]) -> None:
        longest = max((len(sample.tokens) for draft in drafts for sample in draft.samples), default=0)
        if (limit := self.model.position_limit) and longest > limit:
            raise BadRow(f"it has {longest:,} tokens, and the model has a table of only {limit:,} positions")

    def _check_vocabulary(self, tokens: NDArray[np.int32]) -> None:
        size = self.model.vocab_size
        if tokens.view(np.uint32).max(initial=0) >= size:  # negative ids become large
            token = tokens[(tokens < 0) | (tokens >= size)][0]
            raise BadRow(f"the token id {token} is outside the model's vocabulary of {size:,}")


def _targets(sample: Sample | Turn) -> int:
    return int(np.count_nonzero(sample.trained))


def _undefined_tools(chat: Chat) -> set[str]:
    """The tools that are called, and are not among the row's own, or if it has none, named in its system prompt."""
    replies = [message for message in chat.messages if message.role == "assistant"]
    called = {call.name for message in replies for call in message.tool_calls}
    called.update(name for message in replies for name in _WRITTEN_CALL.findall(message.content))
    if chat.tools or not called:
        return called - chat.tool_names
    system = " ".join([str(chat.template_args), *(each.content for each in chat.messages if each.role == "system")])
    return {name for name in called if not re.search(rf"\b{re.escape(name)}\b", system)}


def _prompt(chat: Chat) -> int:
    """A hash of what is said up to the first trained answer to a user."""
    said, asked = [], False
    for index, message in enumerate(chat.messages):
        if asked and index >= chat.context and message.role == "assistant" and message.trained:
            break
        said += [message.role, message.content]
        asked |= message.role == "user"
    return xxhash.xxh3_64_intdigest("\0".join(said).encode())


def _arrays(file: int, records: list[tuple[int, Draft]], too_long: Dropped) -> dict[str, Any]:
    samples = [sample for _, draft in records for sample in draft.samples]
    columns: dict[str, Any] = {
        "tokens": np.concatenate([sample.tokens for sample in samples]) if samples else [],
        "trained": np.concatenate([sample.trained for sample in samples]) if samples else [],
        "lengths": [len(sample.tokens) for sample in samples],
        "records": [_record(draft) for _, draft in records],
        "origins": [(file, line) for line, _ in records],
        "too_long": too_long,
    }
    return {name: np.asarray(values, ARRAYS[name]) for name, values in columns.items()}


def _record(draft: Draft) -> tuple[int, ...]:
    """The fields of `store.RECORD`."""
    lengths, modes = [len(sample.tokens) for sample in draft.samples], draft.modes
    sizes = (len(lengths), sum(lengths), sum(map(_targets, draft.samples)), max(lengths))
    return (draft.prompt, *sizes, modes.count(True), modes.count(False), draft.lost_turns)
