"""OpenAI-shaped messages, checked and brought to one form."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
RESERVED_ARGS = ("messages", "tools", "add_generation_prompt")

_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "ai", "chatgpt"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_READ = {"role", "content", "refusal", "tool_calls", "function_call", "weight", *REASONING_FIELDS}
_MEDIA = re.compile("image|audio|video|^file|_file")
# Any other key is metadata, unless its name says that it holds text, calls or a loss mask.
_MEANINGFUL = re.compile(r"^(reasoning|think|thought|analysis|text$|value$|loss|mask|train|tool_?calls?$)")
EMPTY: tuple[object, ...] = (None, "", [], {})


class BadRow(Exception):
    """A row that cannot be trained on. The message is the cause; the reader adds the file and line."""


class Unread(BadRow):
    """Part of the row would be lost. The cause is followed by the names that `data.columns.ignore` takes for it."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    trained: bool = True  # false for `weight: 0`
    extra: dict[str, Any] = field(default_factory=dict)  # `name`, `tool_call_id`...: for the template


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]
    context: int = 0  # so many messages are a given prompt, whose assistant turns are not answers

    @property
    def tool_names(self) -> set[str]:
        return {tool["function"]["name"] for tool in self.tools or ()}


def parse_chat(messages: object, tools: object = None, template_args: object = None) -> Chat:
    """Check one conversation. Each argument may also be JSON text, as in a CSV cell."""
    messages = _decoded(messages, "messages")
    if not isinstance(messages, list) or not messages:
        raise BadRow(f"`messages` must be a list with at least one message, not {_brief(messages)}")
    parsed = []
    for number, message in enumerate(messages, 1):
        try:
            parsed.append(_message(message))
        except BadRow as error:
            raise type(error)(f"message {number}: {error}", *error.args[1:]) from None
    return Chat(parsed, parse_tools(tools) or None, _template_args(template_args))


def parse_tools(tools: object) -> list[dict[str, Any]]:
    return [_tool(tool) for tool in _items(tools, "tools")]


def parse_calls(calls: object) -> list[ToolCall]:
    return [_call(call) for call in _items(calls, "tool_calls")]


def _message(raw: object) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f"it must be an object with `role` and `content`, not {_brief(raw)}")
    if len(raw) == 2 and type(text := raw.get("content")) is str and "think>" not in text:
        return Message(_role(raw.get("role")), text)  # nearly every message
    # Columnar files give every message every key, with null where it had none.
    fields = {str(key).strip().lower(): value for key, value in raw.items() if value not in EMPTY}
    role = _role(fields.get("role"))
    # An empty list or object is a result, when a tool returns it.
    given = raw["content"] if role == "tool" and "content" in raw else fields.get("content", fields.get("refusal"))
    content, thought = _content(given, role)
    if "content" in fields and "refusal" in fields:
        raise BadRow("it has both `content` and `refusal`; keep one")
    reasoning = _reasoning(fields, thought)
    calls = _items(fields.get("tool_calls"), "tool_calls") + _items(fields.get("function_call"), "function_call")
    if role == "assistant":
        reasoning, content = _split_thinking(reasoning, content)
    elif reasoning or calls:
        raise BadRow(f"a {role} message has {'reasoning' if reasoning else 'tool_calls'}; only an assistant's may")
    if not (content or reasoning or calls or any(str(key).strip().lower() == "content" for key in raw)):
        raise BadRow(f"it has no `content`, only {_brief(list(raw))}")
    trained = _weight(fields.get("weight", 1))
    return Message(role, content, reasoning, tuple(map(_call, calls)), trained, _extra(fields))


def _role(value: object) -> str:
    role = ROLES.get(value.strip().lower()) if isinstance(value, str) else None
    if role is None:
        raise BadRow(f"`role` is {_brief(value)}; use system, user, assistant or tool")
    return role


def _content(value: object, role: str) -> tuple[str, str]:
    """The text, and the reasoning that any thinking parts hold."""
    if not isinstance(value, list | dict):
        return _text(value, "content"), ""
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not (isinstance(value, list) and any(map(_is_part, parts))):
        return json.dumps(value, ensure_ascii=False, default=str), ""  # a tool's structured result
    texts, thoughts = zip(*map(_part, parts), strict=True)
    return "".join(texts), "".join(thoughts)


def _is_part(value: object) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and bool(re.fullmatch(r"(input_|output_)?(text|image|audio|video)(_url)?", kind))


def _part(part: object) -> tuple[str, str]:
    if not isinstance(part, dict):
        return _text(part, "content"), ""
    fields = {key: value for key, value in part.items() if value is not None}
    kind = str(fields.get("type") or next(iter(fields), None))
    _refuse_media(kind, *fields)
    body = next((fields[key] for key in (kind, "text", "content", "value") if key in fields), None)
    if body is not None and kind in ("text", "input_text", "output_text", "refusal"):
        return _text(body, "content"), ""
    if body is not None and kind in REASONING_FIELDS:
        return "", _text(body, kind)
    raise BadRow(f"`content` has a part that is neither text nor thinking: {_brief(part)}")


def _refuse_media(*names: str) -> None:
    for name in names:
        if _MEDIA.search(name):
            raise BadRow(f"it holds `{name}`, and only text is trained; remove images, audio, video and files")


def _text(value: object, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    raise BadRow(f"`{name}` must be text, not {_brief(value)}")


def _reasoning(fields: dict[str, Any], thought: str) -> str:
    found = {name: _text(fields[name], name) for name in REASONING_FIELDS if name in fields}
    found["content"] = thought
    bare = {name: text.strip().removeprefix(OPEN).removesuffix(CLOSE).strip() for name, text in found.items()}
    given = {name: text for name, text in bare.items() if text}
    if len(set(given.values())) > 1:
        raise BadRow(f"it has different reasoning in `{'` and `'.join(given)}`; keep one")
    reasoning = next(iter(given.values()), "")
    if CLOSE in reasoning:
        raise BadRow(f"its reasoning holds {CLOSE}, so the think tag would be closed twice; remove it")
    return reasoning


def _split_thinking(reasoning: str, content: str) -> tuple[str, str]:
    """Move inline reasoning out of a reply. Beside a reasoning field, a later tag is just text."""
    opened = content.lstrip().startswith(OPEN)
    if reasoning and not opened:
        return reasoning, content.lstrip()
    opens, closes = content.count(OPEN), content.count(CLOSE)
    if not opens and not closes:
        return "", content
    if closes > 1:
        raise BadRow(f"the think tag is closed twice; keep one {CLOSE}, between the reasoning and the answer")
    if opens > closes:
        raise BadRow(f"a think tag is left open; end the reasoning with {CLOSE}")
    if opens and not opened:
        raise BadRow(f"there is text before {OPEN}; the reasoning must come first")
    inline, _, answer = content.partition(CLOSE)
    inline = inline.strip().removeprefix(OPEN).strip()
    if reasoning and inline and inline != reasoning:
        raise BadRow("it has different reasoning in a field and in think tags; keep one")
    return reasoning or inline, answer.lstrip()


def _weight(value: object) -> bool:
    if value not in (0, 1, "0", "1"):
        raise BadRow(f"`weight` must be 0 or 1, not {_brief(value)}")
    return value in (1, "1")


def _extra(fields: dict[str, Any]) -> dict[str, Any]:
    extra = {key: value for key, value in fields.items() if key not in _READ}
    _refuse_media(*extra)
    for key in filter(_MEANINGFUL.match, extra):
        cause = f"`{key}` would be lost; use `content`, `reasoning_content`, `tool_calls` or `weight`"
        raise Unread(cause, f"message.{key}")
    return extra


def _call(raw: object) -> ToolCall:
    raw = _decoded(raw, "tool_calls")
    function = _function(raw, "tool_calls")
    given = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), None)
    arguments = _decoded(given, "arguments")
    if not isinstance(arguments, dict | None):
        raise BadRow(f"the `arguments` of {function['name']} must be a JSON object, not {_brief(arguments)}")
    for key in function.keys() - {"name", "arguments", "parameters", "args", "id", "type", "index"}:
        if function[key] not in EMPTY:
            raise BadRow(f"`{key}` in `tool_calls` would be lost; a call has `name` and `arguments`")
    return ToolCall(function["name"], arguments or {}, _text(raw.get("id"), "id") or None)


def _tool(raw: object) -> dict[str, Any]:
    raw = _decoded(raw, "tools")
    function = _function(raw, "tools")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": _decoded(function["parameters"], "parameters") or {}}
    if raw.get("function"):
        return {**({} if "type" in raw else {"type": "function"}), **raw, "function": function}
    return {
        "type": "function",
        "function": {k: v for k, v in function.items() if (k, v) != ("type", "function")},
    }


def _function(raw: object, name: str) -> dict[str, Any]:
    """The named function in a call or a definition, with or without OpenAI's wrapper."""
    function = _decoded(raw.get("function") or raw, name) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"each of `{name}` must be an object with a function `name`, not {_brief(raw)}")
    return function


def _template_args(value: object) -> dict[str, Any]:
    args = _decoded(value, "template arguments")
    if args is None:
        return {}
    if not isinstance(args, dict):
        raise BadRow(f"template arguments must be an object, not {_brief(args)}")
    for key in args.keys() & RESERVED_ARGS:
        raise BadRow(f"`{key}` cannot be a template argument; remove it")
    return {key: item for key, item in args.items() if item is not None}


def _items(value: object, name: str) -> list[Any]:
    value = _decoded(value, name)
    if value in EMPTY:
        return []
    return value if isinstance(value, list) else [value]


def _decoded(value: object, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"`{name}` is text that is not valid JSON ({error}): {_brief(value)}") from None


def _brief(value: object) -> str:
    text = "missing" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
