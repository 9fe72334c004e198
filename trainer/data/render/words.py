"""Tokenizing each distinct word once, where that gives exactly the tokens of the whole text.

Most tokenizers break a text before the space that starts a word, and never merge across the break. Finding
the breaks takes most of their time; a dictionary of the words seen so far is several times quicker.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

# Runs up to the next space that follows something other than white space.
_WORDS = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")
_MAX_CHARACTERS = 2_000_000  # of remembered words: a few tens of megabytes


def breaks_at_words(backend: Any) -> bool:
    """Whether a tokenizer's model sees the same chunks from a text as from its words one by one."""
    # Other normalizers may remove a character, and so bring white space together.
    if repr(backend.normalizer) not in ("None", "NFC()", "Sequence(normalizers=[])"):
        return False
    added = backend.get_added_tokens_decoder().values()
    if backend.pre_tokenizer is None or any(token.rstrip or " " in token.content for token in added):
        return False

    def chunks(text: str) -> list[str]:
        return [chunk for chunk, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    kinds = [
        "a",
        "Ab",
        "1",
        "123",
        ".",
        ",",
        "'",
        "'s",
        "/",
        "_",
        "\u4e2d",
        "\u0301",
        "\n",
        "\r\n",
        "\t",
        " ",
    ]
    texts = [f"{left} {right}" for left, right in itertools.product(kinds, [*kinds, ""])]
    return all(
        chunks(text) == [chunk for word in _WORDS.findall(text) for chunk in chunks(word)]
        for text in [*texts, "".join(texts)]
    )


class WordCache:
    def __init__(self, encode: Callable[[list[str]], list[bytes]]) -> None:
        self._encode = encode
        self._known: dict[str, bytes] = {}
        self._characters = 0

    def __call__(self, texts: list[str]) -> list[bytes]:
        """Each text's tokens, packed as `encode` packs them."""
        if self._characters > _MAX_CHARACTERS:
            self._known, self._characters = {}, 0
        split = list(map(_WORDS.findall, texts))
        new = list(set(itertools.chain.from_iterable(split)).difference(self._known))
        self._known.update(zip(new, self._encode(new), strict=True))
        self._characters += sum(map(len, new))
        tokens = self._known.__getitem__
        return [b"".join(map(tokens, words)) for words in split]
