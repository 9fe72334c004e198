"""Tokenizing many overlapping texts, each distinct piece once.

A tokenizer splits its input at added tokens before it does anything else. So a text that is cut just
before such a token gives, piece by piece, exactly the tokens of the whole, and a chat's history is
tokenized once however many turns repeat it.
"""

import re
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.chat import BadRow
from trainer.data.render.words import WordCache, breaks_at_words

# A private-use character, which merges with nothing: text after it is not at the start of a string.
_FILLER = "\U000f0000"

# A text, as the pieces that make it up: (a piece's place in the batch, its leading tokens to leave out).
Span = list[tuple[int, int]]


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts` at a place. With no texts it never matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Encoder:
    """What is known about a tokenizer. `sample` shows the added tokens that are worth cutting at."""

    def __init__(self, tokenizer: Any, sample: str) -> None:
        self._backend = tokenizer.backend_tokenizer
        added = list(self._backend.get_added_tokens_decoder().values())
        used = [token for token in added if token.content in sample and token.content.strip()]
        contents = [token.content for token in added]
        self.cuts = re.compile(f"({any_of(t.content for t in used if _always_splits(t, contents))})")
        self._endings = {token.content: token.rstrip for token in used}
        self._lengths: dict[str, int] = {"": 0}
        alone, filler, after = self._whole(["a", _FILLER, _FILLER + "a"])
        self._marks_start = alone != after[len(filler) :]
        self._packed = WordCache(self._whole) if breaks_at_words(self._backend) else self._whole

    def encode(self, texts: list[str]) -> list[NDArray[np.int32]]:
        """Read-only tokens for each text, with no special tokens added."""
        return [np.frombuffer(packed, np.int32) for packed in self._packed(texts)]

    def _whole(self, texts: list[str]) -> list[bytes]:
        # A tokenizer's file, or its last call through Transformers, may have left these on.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]

    def anchor(self, before: str) -> tuple[str, int]:
        """What to put in front of a text that continues `before`, and the tokens that this takes.

        SentencePiece writes a space at the start of a string, which a model that continues a prompt does not.
        """
        if not before or not self._marks_start:
            return "", 0
        bare = before.rstrip()
        ends = (end for end, strips in self._endings.items() if (bare if strips else before).endswith(end))
        anchor = next(ends, _FILLER)
        if anchor not in self._lengths:
            self._lengths[anchor] = len(self.encode([anchor])[0])
        return anchor, self._lengths[anchor]


def _always_splits(token: Any, added: list[str]) -> bool:
    """Whether the tokenizer starts a new piece wherever this token's text is, whatever surrounds it."""
    text = token.content
    if token.normalized or token.lstrip or token.single_word or re.match(r"[\w\s]", text):
        return False
    return not any(
        other[start:].startswith(text) or text.startswith(other[start:])
        for other in added
        if text[0] in other
        for start in range(other == text, len(other))
        if other[start] == text[0]
    )


class Batch:
    """Collects texts, tokenizes their distinct pieces in one call, and puts the texts together again."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._places: dict[str, int] = {}
        self._tokens: list[NDArray[np.int32]] = []

    def add(self, texts: list[str], before: str = "") -> Span:
        """Texts that follow `before` and one another, each tokenized separately."""
        span = []
        for text in texts:
            anchor, skip = self._encoder.anchor(before)
            first, *rest = self._encoder.cuts.split(anchor + text)
            if first:
                span.append((self._place(first), skip))
                skip = 0
            for at in range(0, len(rest), 2):
                span.append((self._place(rest[at] + rest[at + 1]), skip))
                skip = 0
            before = text
        return span

    def _place(self, piece: str) -> int:
        place = self._places.get(piece)
        if place is None:
            check_unicode(piece)
            place = self._places[piece] = len(self._places)
        return place

    def run(self) -> None:
        self._tokens = self._encoder.encode(list(self._places))

    def arrays(self, span: Span) -> list[NDArray[np.int32]]:
        return [self._tokens[place][skip:] if skip else self._tokens[place] for place, skip in span]


def check_unicode(text: str) -> None:
    """JSON can spell half of a surrogate pair, and one such text would fail the tokenizer's whole batch."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"it holds {text[error.start]!a}, half of a character; repair or remove it") from None
