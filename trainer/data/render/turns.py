"""An assistant turn as text, as tokens, and merged into samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.sample import Sample


class Draft(NamedTuple):
    """A turn as text. The strings of each list are tokenized separately."""

    context: list[str]
    target: list[str]
    stop: list[int]  # the tokens that follow the target and end the turn
    thinking: bool
    seen: list[str]  # when all tokens are trained: the start of the context that earlier turns cover


@dataclass(frozen=True)
class Turn:
    """tokens: [length], the context and then the target. trained: [length]."""

    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    thinking: bool


def merge_turns(turns: Sequence[Turn]) -> list[Sample]:
    """One record's turns as samples. A turn whose tokens are a prefix of another's is trained inside it."""
    if len(turns) == 1:
        return [Sample(turns[0].tokens, turns[0].trained)]
    hosts: dict[int, tuple[bytes, NDArray[np.bool_]]] = {}
    for index in sorted(range(len(turns)), key=lambda i: -len(turns[i].tokens)):
        tokens, trained = turns[index].tokens.tobytes(), turns[index].trained
        for longer, mask in hosts.values():
            # A mask cannot count a target twice, so turns that train the same token stay apart.
            if longer.startswith(tokens) and not (mask[: len(trained)] & trained).any():
                mask[: len(trained)] |= trained
                break
        else:
            hosts[index] = tokens, trained.copy()
    return [Sample(turns[index].tokens, hosts[index][1]) for index in sorted(hosts)]
