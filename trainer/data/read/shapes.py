"""A row of any shape -> chats, a text or tokens."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.data.chat import REASONING_FIELDS, BadRow, Chat, Unread, parse_chat
from trainer.data.read.columns import MASKS, OPTIONAL, RowLayout
from trainer.data.read.files import Number, parse_json
from trainer.data.read.spellings import check_messages, respell
from trainer.data.read.unused import check_answered, check_kept, check_meaning, check_unused
from trainer.data.sample import Sample

IGNORED_LABEL = -100
# Every turn is rendered with its history, so the work grows with the square of a chat's length.
MAX_MESSAGES = 4000
MAX_AREA = 2_000_000_000

Message = dict[str, Any]
Fields = dict[str, Any]
# One chat, or a pair's chosen and rejected ones; plain text; or the user's own tokens.
Content = list[Chat] | str | Sample

# A list of messages in a table's cell.
_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')


def convert(row: dict[str, Any], layout: RowLayout, table: bool, legacy: bool = False) -> Content:
    """`table` says that the row is from a CSV or TSV file, where every value is text."""
    if media := [name for name in layout.media if row[name]]:
        raise Unread(
            f"the column '{media[0]}' holds images, audio or video, and only text is trained; remove it", *media
        )
    check_unused(row, layout)
    fields = {field: row[name] for field, name in layout.columns.items() if row[name] not in (None, "")}
    if legacy:
        lists = {field: parse_json(cell) for field, cell in fields.items() if table and _MESSAGES_AS_TEXT.match(cell)}
        return _content(fields | lists, row, layout)
    if layout.shape not in ("text", "tokens"):
        # NaN is how pandas writes an empty cell.
        fields = {field: value for field, value in fields.items() if value == value or field not in OPTIONAL}
        fields = respell(fields, layout, table)
        check_messages(fields)
    content = _content(dict(fields), row, layout)
    if isinstance(content, list):
        check_kept(fields, layout, content[0])
    check_meaning(row, layout, content)
    return content


def _content(fields: Fields, row: dict[str, Any], layout: RowLayout) -> Content:
    if layout.shape == "text":
        return _text(_required(fields, "text"), "text")
    if layout.shape == "tokens":
        return _tokens(fields)
    if layout.shape == "pair":
        return _pair(fields)
    messages = _answered(fields, "completion") if "completion" in layout.columns else _context(fields)
    if "reasoning" in fields:
        if any(map(messages[-1].get, REASONING_FIELDS)):
            raise BadRow("both the reasoning column and the answer hold reasoning; keep one")
        messages[-1] = messages[-1] | {"reasoning_content": _text(fields["reasoning"], "reasoning")}
    chat = _chat(messages, fields)
    if "completion" not in layout.columns:
        check_answered(chat, row)
    elif isinstance(fields.get("prompt"), list):
        answers = max(1, len(messages) - len(_context(fields)))
        chat = replace(chat, context=len(chat.messages) - answers)
    return [chat]


def _answered(fields: Fields, field: str) -> list[Message]:
    """The conversation that ends in this field's answer."""
    answer = _messages(_required(fields, field), "assistant", field)
    opening = parse_chat(answer[:1]).messages[0].role if len(answer) > 1 else "assistant"
    return _context(fields) + answer if opening == "assistant" else answer  # it may repeat the prompt


def _chat(messages: list[Message], fields: Fields) -> Chat:
    if "system" in fields:
        system = {"role": "system", "content": _text(fields["system"], "system")}
        if str(messages[0].get("role")).strip().lower() != "system":
            messages = [system, *messages]
        elif messages[0].get("content") != system["content"]:
            raise BadRow("the system column and the system message differ; keep one")
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"the chat has more than the limit of {MAX_MESSAGES:,} messages; split it")
    chat = parse_chat(messages, fields.get("tools"), fields.get("template_args"))
    if len(messages) * sum(len(message.content) for message in chat.messages) > MAX_AREA:
        raise BadRow(f"the chat's messages times its characters exceed the limit of {MAX_AREA:,}; split it")
    return chat


def _context(fields: Fields) -> list[Message]:
    """The conversation, or else the history and the prompt."""
    if "messages" in fields:
        return _messages(_nested(fields["messages"]), None, "messages")
    parts = {field: fields[field] for field in ("prompt", "input") if field in fields}
    if not parts:
        raise BadRow("the row has no prompt and no messages")
    prompt = next(iter(parts.values()))
    if len(parts) == 2:
        prompt = "\n\n".join(text for field, part in parts.items() if (text := _text(part, field)).strip())
    return _history(_nested(fields.get("history", []))) + _messages(prompt, "user", "prompt")


def _history(history: Any) -> list[Message]:
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [
            {"role": role, "content": _text(text, "history")}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return _messages(history, None, "history")


def _pair(fields: Fields) -> list[Chat]:
    if isinstance(fields.get("input"), dict):  # OpenAI's form
        given = fields.pop("input")
        fields |= {field: given[field] for field in ("messages", "tools") if given.get(field)}
    chosen, rejected = (_chat(_answered(fields, field), fields) for field in ("chosen", "rejected"))
    if not all(side.messages[-1].role == "assistant" and side.messages[-1].trained for side in (chosen, rejected)):
        raise BadRow("each side of a pair must end in an assistant's answer, without `weight: 0`")
    if chosen.messages[:-1] != rejected.messages[:-1]:
        raise BadRow("the chosen and rejected conversations differ before their final answers")
    return [chosen, rejected]


def _messages(value: Any, role: str | None, field: str) -> list[Message]:
    """A list of messages, one message, or, if a role is given, its text."""
    if role and not isinstance(value, list | dict):
        return [{"role": role, "content": _text(value, field)}]
    messages = [value] if isinstance(value, dict) else value
    if not (messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise BadRow(f"the {field} column should be {'text or ' if role else ''}a list of messages")
    return [_message(message) for message in messages]


def _message(message: Message) -> Message:
    """ShareGPT's form, and capitalised keys, in OpenAI's form."""
    if "role" not in message or "content" not in message:
        renamed = {"from": "role", "value": "content"}
        keys = (key.strip().lower() for key in message)
        message = {renamed.get(key, key): value for key, value in zip(keys, message.values(), strict=True)}
    if isinstance(message.get("content"), Number):
        message = message | {"content": message["content"].text}
    if str(message.get("role")).strip().lower() == "function_call":
        return message | _function_call(message.get("content"))
    return message


def _function_call(value: Any) -> Message:
    """One call or a list of them, as JSON, which reasoning in think tags may precede."""
    thought = ""
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        thought, tag, value = value.rpartition("</think>")
        thought += tag
    if not (calls := _nested(value)):
        raise BadRow("a function_call message holds no call")
    return {"role": "assistant", "content": thought, "tool_calls": calls}


def _tokens(fields: Fields) -> Sample:
    _required(fields, "input_ids")
    lists = {field: _integers(value, field) for field, value in fields.items()}
    tokens = lists["input_ids"]
    if wrong := [field for field, values in lists.items() if len(values) != len(tokens)]:
        raise BadRow(f"{wrong[0]} has {len(lists[wrong[0]])} entries and input_ids has {len(tokens)}")
    labels = lists.get("labels", tokens)
    trained = labels != IGNORED_LABEL
    for field in MASKS:
        trained &= lists.get(field, 1) != 0
    real = lists.get("attention_mask", np.ones_like(tokens)) != 0
    if (trained & real & (labels != tokens)).any():
        raise BadRow(f"each label should be its own token or {IGNORED_LABEL}; do not shift the labels")
    tokens, trained = tokens[real], trained[real]
    trained[:1] = False
    if not trained.any():
        raise BadRow("no token after the first has a label")
    return Sample(tokens, trained)


def _integers(value: Any, field: str) -> Any:
    values = _nested(value)
    if isinstance(values, list) and all(isinstance(each, int) and abs(each) < 2**31 for each in values):
        return np.array(values, np.int32)
    raise BadRow(f"{field} should be a list of whole numbers that fit in 32 bits")


def _required(fields: Fields, field: str) -> Any:
    value = fields.get(field)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise BadRow(f"the {field} column is empty")
    return value


def _nested(value: Any) -> Any:
    """A list or mapping, which tables and some exports hold as JSON text."""
    return parse_json(value) if isinstance(value, str) else value


def _text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, int | float) and value == value:  # NaN is how pandas writes an empty cell
        return json.dumps(value)
    raise BadRow(f"the {field} column should be text, not {str(value)[:40]!r}")
