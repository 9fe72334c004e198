"""Recognises a row's shape from the names of its columns."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal

from trainer.config.data import Columns
from trainer.data.chat import BadRow

# field -> the names that it usually has. Of several in one row, the first two settle it; others are in doubt.
NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "template_args": ("chat_template_kwargs",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "problem", "query"),
    "input": ("input", "context"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "completion": ("completion", "output", "response", "answer", "solution"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "completion_mask": ("completion_mask",),
    "assistant_masks": ("assistant_masks", "assistant_mask"),
    "loss_mask": ("loss_mask",),
}
MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # 0 where a token is not trained
OPTIONAL = {"tools", "system", "history", "input", "reasoning"}  # a row may lack these
MEDIA = {"image", "images", "audio", "audios", "video", "videos"}

Shape = Literal["pair", "tokens", "messages", "exchange", "text"]
_CONTEXT = ("tools", "template_args", "system")
# shape -> (the field that marks it, the other fields that it reads), the first that fits being chosen
SHAPES: dict[Shape, tuple[str, tuple[str, ...]]] = {
    "pair": ("chosen", ("rejected", "messages", "prompt", "input", "history", *_CONTEXT)),
    "tokens": ("input_ids", ("labels", "attention_mask", *MASKS)),
    "messages": ("messages", _CONTEXT),
    "exchange": ("completion", ("prompt", "input", "history", "reasoning", *_CONTEXT)),
    "text": ("text", ()),
}


@dataclass(frozen=True)
class RowLayout:
    shape: Shape
    columns: dict[str, str]  # field -> the row's column
    media: list[str]
    unused: list[str]
    named: set[str]  # the fields whose columns the user chose
    ignored: list[str]


class RowLayouts:
    """The layout for each set of column names, given the user's own names for fields."""

    def __init__(self, columns: Columns) -> None:
        self.named, self.ignored = columns.named, [plain(name) for name in columns.ignore]
        self._of = functools.lru_cache(maxsize=256)(self._recognise)

    def without_ignored(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if plain(name) not in self.ignored} if self.ignored else row

    def of(self, row: dict[str, Any]) -> RowLayout:
        """Null columns have no say, as files of mixed shapes are full of them, unless nothing else fits."""
        try:
            return self._of(tuple(name for name, value in row.items() if value is not None))
        except BadRow:
            return self._of(tuple(row))

    def is_header(self, cells: list[str]) -> bool:
        try:
            self._of(tuple(self.without_ignored(dict.fromkeys(cells))))
        except BadRow:
            return False
        return True

    def _recognise(self, names: tuple[str, ...]) -> RowLayout:
        found = self._candidates(names)
        fitting = [shape for shape, (mark, _) in SHAPES.items() if found[mark]]
        asked = found["prompt"] or found["input"]
        if asked and found["tools"] and not fitting:  # xLAM's calls; elsewhere, alternatives to choose from
            found["completion"] = [name for name in names if plain(name) == "answers"]
            fitting = ["exchange"] if found["completion"] else []
        # A column that the user names as the completion may hold the whole conversation.
        if "exchange" in fitting and not (asked or ("completion" in self.named and not found["messages"])):
            fitting.remove("exchange")
        if not fitting:
            raise BadRow(
                f"no known shape has the columns {_listed(names)}. Name yours, "
                "as in data.columns.prompt=NAME data.columns.completion=NAME"
            )
        shape = max(fitting, key=lambda shape: SHAPES[shape][0] in self.named)
        fields = [SHAPES[shape][0], *SHAPES[shape][1]]
        if shape == "messages":
            # Beside a conversation, such columns are notes on it unless the user says otherwise.
            fields += [field for field in ("completion", "reasoning") if field in self.named]
        if "prompt" in fields and not ("messages" in fields and found["messages"]):
            _settle_prompt(found)
        columns = {field: _only(field, found[field]) for field in fields if found[field]}
        media = [name for name in names if plain(name) in MEDIA]
        unused = [name for name in names if name not in columns.values()]
        return RowLayout(shape, columns, media, unused, set(self.named), self.ignored)

    def _candidates(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        taken = {plain(name) for name in self.named.values()}
        free = [name for name in names if plain(name) not in taken]
        found = {field: [name for name in free if plain(name) in usual] for field, usual in NAMES.items()}
        for field, wanted in self.named.items():
            found[field] = [name for name in names if plain(name) == plain(wanted)]
            if not found[field] and field not in OPTIONAL:
                raise BadRow(f"data.columns.{field}={wanted} is not among the columns {_listed(names)}")
        return found


def _settle_prompt(found: dict[str, list[str]]) -> None:
    """Beside an instruction, a question is its input. Any other second prompt would be lost."""
    names = sorted(found["prompt"], key=lambda name: plain(name) != "instruction")
    if len(names) == 2 and plain(names[0]) == "instruction" and plain(names[1]) != "prompt" and not found["input"]:
        found["prompt"], found["input"] = names[:1], names[1:]
    elif len(names) > 1:
        raise BadRow(
            f"each of the columns {_listed(tuple(names))} could be the prompt. "
            "Choose with data.columns.prompt=NAME, and add another to it with data.columns.input=NAME"
        )


def _only(field: str, names: list[str]) -> str:
    settled = [name for name in names if plain(name) in NAMES[field][:2]] or names
    if len(settled) > 1:
        fix = f"Choose with data.columns.{field}=NAME" if field in Columns.model_fields else "Remove one"
        raise BadRow(f"each of the columns {_listed(tuple(settled))} could be the {field}. {fix}")
    return settled[0]


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """`System Prompt `, `systemPrompt` and `system-prompt` are all `system_prompt`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip().strip('"')).lower()


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "(none)"
