"""Refuses a row if a column that its shape does not read would change what the row means."""

import re
from typing import Any

from trainer.data.chat import BadRow, Chat
from trainer.data.columns import MASKS, NAMES, Layout, plain
from trainer.data.files import Number

_PER_TOKEN = re.compile("mask|label|loss|weight")
_MASK_NAMES = {name for field in ("labels", *MASKS) for name in NAMES[field]}


def check_unused(row: dict[str, Any], layout: Layout) -> None:
    for name in layout.unused:
        value = row[name]
        if isinstance(value, list | dict) or (kind := plain(name)) not in ("weight", "label"):
            continue
        text = (value.text if isinstance(value, Number) else str(value)).strip().lower()
        if kind == "weight" and text in ("0", "0.0", "false"):
            raise BadRow(f"'{name}' is 0, so the row is not to be trained; remove the row, or that column")
        if kind == "label" and text == "false" and layout.shape != "text":
            raise BadRow(f"'{name}' is false, which marks an unwanted answer; remove the row, or that column")
    if layout.shape == "tokens":
        _check_masks(row, layout)
    elif layout.shape == "text" and not layout.chosen_by_user and _filled(row, "prompt"):
        for name in row:
            if plain(name) in NAMES["completion"]:
                raise BadRow(f"the {name} column is empty; to train the text alone, set data.columns.text")


def check_answered(chat: Chat, row: dict[str, Any]) -> None:
    """For a conversation that was read without a completion."""
    if chat.messages[-1].role == "user" and (name := _filled(row, "completion")):
        raise BadRow(f"the messages end in a user's turn; if '{name}' answers it, set data.columns.completion={name}")


def _check_masks(row: dict[str, Any], layout: Layout) -> None:
    for name in layout.unused:
        if _PER_TOKEN.search(plain(name)) and str(row[name]).lstrip().startswith("["):
            raise BadRow(f"'{name}' would be lost; say what is trained in `labels` or `loss_mask`")
    masks = [name for name in row if plain(name) in _MASK_NAMES or name == layout.columns.get("labels")]
    if masks and all(row[name] in (None, "") for name in masks):
        raise BadRow(f"the {masks[0]} column is empty; fill it, or remove it to train every token")


def _filled(row: dict[str, Any], field: str) -> str | None:
    """A column that has one of the field's usual names, and a value."""
    return next((name for name in row if row[name] not in (None, "") and plain(name) in NAMES[field]), None)
