"""Cells whose text stands for something else: a list of messages, a transcript, a list of calls or a flag."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

from trainer.data.chat import CLOSE, OPEN, REASONING_FIELDS, ROLES, BadRow, Unread
from trainer.data.read.columns import RowLayout, plain
from trainer.data.read.files import Number, parse_json

Fields = dict[str, Any]

ANSWERS = ("completion", "chosen", "rejected")
_PROMPTS = ("prompt", "input")
_SPOKEN = {"messages", "history", *_PROMPTS, *ANSWERS}
_STRUCTURED = ("messages", "history", "tools", "template_args")  # never plain text
_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_FLAGS = dict.fromkeys(("on", "true", "yes", "1", "enabled"), True)
_FLAGS |= dict.fromkeys(("off", "false", "no", "0", "disabled", "none"), False)
_EFFORTS = ("minimal", "low", "medium", "high")
_NOT_THOUGHT = "which is an effort and not a thought; put it in chat_template_kwargs"
_SAID = ("content", "value", *REASONING_FIELDS)
_MENTION = re.compile(r"""[\w:,] +</think>|</think> +\S|[`'"*(\[]</think>[`'"*)\]]""")
_SPEAKER = r"(?:### ?)?(Human|User|Assistant):"
# A special token at the start, and one that opens an answer near the end. Other tags, as of HTML, are text.
_TEMPLATED = re.compile(
    r"\s*(<[|\uff5c][^<>\s]*>|<(s|bos|start_of_turn)>|\[INST\]).*([>|\uff5c](assistant|model)\b|\[/INST\])", re.I | re.S
)


def respell(fields: Fields, layout: RowLayout, table: bool) -> Fields:
    """A chat's or a pair's fields, with each such cell as what it stands for."""
    fields = dict(fields)
    for field in _STRUCTURED:
        if isinstance(fields.get(field), str):
            with suppress(BadRow):  # its reader names the field
                fields[field] = literal(fields[field])
    if "prompt" not in fields and isinstance(fields.get("input"), str | list):
        fields["prompt"] = fields.pop("input")
    fields |= _message_lists(fields, table)
    fields |= _transcripts(fields)
    for field in ANSWERS:
        if "tools" in fields and are_calls(fields.get(field)):
            fields[field] = {"role": "assistant", "tool_calls": fields[field]}
    if isinstance(args := fields.get("template_args"), dict):
        fields["template_args"] = _without(args, "chat_template_kwargs", layout)
    _reasoning_flag(fields, layout)
    for field in fields.keys() & _SPOKEN:
        value = fields[field]
        fields[field] = (
            [_message(each, layout) for each in value] if isinstance(value, list) else _message(value, layout)
        )
    return fields


def check_messages(fields: Fields) -> None:
    for field in fields.keys() & _SPOKEN:
        for item in fields[field] if isinstance(fields[field], list) else [fields[field]]:
            if not isinstance(item, dict):
                item = {"role": "user" if field in _PROMPTS else "assistant", "content": item}
            said = item.get("content", item.get("value", item))
            if said is None and role_of(item) == "user":
                raise BadRow("a user's message is null; give it its text, or remove the row")
            if CLOSE in str(said) and role_of(item) == "assistant":
                apart = any(map(item.get, REASONING_FIELDS)) or (field in ANSWERS and "reasoning" in fields)
                if not apart:
                    _check_closing_tag("".join(texts(said)))


def _check_closing_tag(answer: str) -> None:
    """A lone closing tag ends the reasoning that a prompt opened, unless the answer may only be speaking of it."""
    before, _, after = answer.partition(CLOSE)
    if OPEN not in answer and (before.count("```") % 2 or _MENTION.search(f"{before[-20:]}{CLOSE}{after[:20]}")):
        raise BadRow(
            f"an answer has {CLOSE} inside a sentence or a code block, which is ambiguous; if it ends "
            f"reasoning, begin the answer with {OPEN}, and if not, reword it or leave the row out"
        )


def literal(text: str) -> Any:
    """JSON, or a list or mapping as Python prints it, which is what pandas writes in a cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Number.parse, strict=False) if text.strip() else None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # NumPy prints no commas
        return json.loads(json.dumps(value))  # without tuples, sets or bytes
    return parse_json(text)  # says what is wrong with it


def listed(text: str) -> list[Any]:
    """The items of a listing: one, a list of them, or one on each line."""
    try:
        value = literal(text)
    except BadRow:
        return [literal(line) for line in text.split("\n") if line.strip()]
    return value if isinstance(value, list) else [value] if value else []


def are_calls(value: Any) -> bool:
    calls = value if isinstance(value, list) else [value]
    functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
    return bool(calls) and all(
        isinstance(each, dict) and "name" in each and each.keys() & {"arguments", "parameters", "args"}
        for each in functions
    )


def texts(value: Any) -> Iterator[str]:
    """What a cell says: its text, or that of its messages or items."""
    if isinstance(value, dict):
        for key, item in value.items():
            if plain(str(key)) in _SAID or not (key == "type" or role_of(value)):
                yield from texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts(item)
    elif value is not None and (text := str(value).strip()):
        yield text


def _message_lists(fields: Fields, table: bool) -> Fields:
    """Lists that were saved as text. An answer may also be about messages, and then it stays text."""
    cells = {field: fields[field] for field in (*_PROMPTS, *ANSWERS) if isinstance(fields.get(field), str)}
    lists = {field: found for field, cell in cells.items() if (found := _as_messages(cell, table))}
    if not table and len(lists) < max(len(cells), 2):  # the file could have held a list, so only all of them count
        return {}
    if "prompt" in cells and "prompt" not in lists:
        prompt = cells["prompt"].strip()
        return {
            field: found
            for field, found in lists.items()
            if role_of(found[0]) == "assistant" or any(prompt in text for text in texts(found))
        }
    return lists


def _as_messages(cell: str, table: bool) -> list[Any] | None:
    if not _OBJECTS.match(cell):
        return None
    try:
        value = literal(cell)
    except BadRow:
        if table and _MESSAGES.match(cell):  # as when a spreadsheet has cut a long cell
            raise
        return None
    messages = value if isinstance(value, list) else [value]
    spoken = all(role_of(each) and {"content", "value", "tool_calls"} & set(map(plain, each)) for each in messages)
    return messages if spoken else None


def role_of(message: Any) -> str | None:
    names = {plain(str(key)): value for key, value in message.items()} if isinstance(message, dict) else {}
    role = str(names.get("role", names.get("from"))).strip().lower()
    return "assistant" if role == "function_call" else ROLES.get(role)


def _transcripts(fields: Fields) -> Fields:
    """`Human: ... Assistant:` as a prompt, or as whole conversations that start with the prompt, if there is one."""
    prompt = fields.get("prompt", "")
    found: Fields = {}
    if "messages" in fields or not isinstance(prompt, str):
        return {}
    if _TEMPLATED.match(prompt[:100] + prompt[100:][-100:]):
        raise BadRow("the prompt is in a chat template already, and would get a second one; give it as messages")
    if (turns := _turns(prompt)) and turns[-1] == {"role": "assistant", "content": ""}:
        found["prompt"] = turns[:-1]
    for field in ANSWERS:
        if isinstance(answer := fields.get(field), str):
            if answer.lstrip().startswith(prompt.strip()) and (whole := _turns(answer)):
                found[field] = whole
            elif "prompt" in found:
                found[field] = answer.strip()
    return found


def _turns(text: str) -> list[dict[str, str]]:
    if not (opening := re.match(rf"\s*{_SPEAKER}", text)) or opening[1] == "Assistant":
        return []
    gap = "\n\n" if "\n\nAssistant:" in text else r"(?:\n|(?=###))"
    _, *parts = re.split(gap + _SPEAKER, "\n\n" + text.lstrip())
    turns = [
        {"role": ROLES[speaker.lower()], "content": said.strip()}
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    ]
    return turns if turns and turns[-1]["role"] == "assistant" else []


def _reasoning_flag(fields: Fields, layout: RowLayout) -> None:
    word = _word(fields.get("reasoning"))
    if word in _EFFORTS:
        name = layout.columns["reasoning"]
        raise Unread(f"'{name}' is '{word}', {_NOT_THOUGHT}", name)
    if word in _FLAGS:
        del fields["reasoning"]
        if isinstance(args := fields.get("template_args") or {}, dict):
            fields["template_args"] = {"enable_thinking": _FLAGS[word]} | args


def _word(value: Any) -> str:
    return "" if value is None else str(value)[:20].strip().lower()


def _message(message: Any, layout: RowLayout) -> Any:
    """Without its ignored fields, and without a flag in the place of reasoning."""
    if not isinstance(message, dict) or len(message) <= 2:
        return message
    kept = _without(message, "message", layout)
    for key, value in kept.items():
        if plain(key) in REASONING_FIELDS and _word(value) in _EFFORTS:
            raise Unread(f"a message's `{key}` is '{value}', {_NOT_THOUGHT}", f"message.{key}")
    return {
        key: value for key, value in kept.items() if not (plain(key) in REASONING_FIELDS and _word(value) in _FLAGS)
    }


def _without(values: dict[str, Any], prefix: str, layout: RowLayout) -> dict[str, Any]:
    return {str(key): value for key, value in values.items() if f"{prefix}.{plain(str(key))}" not in layout.ignored}
