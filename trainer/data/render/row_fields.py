"""A row's template arguments and its messages' other fields: each is read by the template, moved, or refused."""

import functools
from dataclasses import replace

from trainer.data.chat import EMPTY, BadRow, Chat, Message, Unread, parse_tools
from trainer.data.read.spellings import listed
from trainer.data.read.unused import lost, meaning
from trainer.data.render.jinja import Json
from trainer.data.render.probes import ANSWER, CALL, QUESTION, RESULT, SWITCHES, Prober, marker

_SYSTEM = Message("system", marker("system"))
# role -> a chat that holds a message of that role
_CHATS = {
    "system": [_SYSTEM, QUESTION],
    "user": [QUESTION],
    "assistant": [QUESTION, ANSWER],
    "tool": [QUESTION, CALL, RESULT],
}


class RowFields:
    """`prober` is None where there is no template."""

    def __init__(self, prober: Prober | None) -> None:
        self._prober = prober
        # Without its switch, a turn's own reasoning still says which mode it is in.
        self._known = {switch.name for switch in SWITCHES[:3]} | (prober.template.arguments if prober else set())
        self._bare = bool(prober and prober.prints_bare_parameters())
        self._reads = functools.lru_cache(1024)(self._probe)

    def read(self, chat: Chat) -> Chat:
        for number, message in enumerate(chat.messages, 1):
            for key, value in message.extra.items():
                if (kind := meaning(key, value)) and not self._reads(message.role, key):
                    cause = f"`{key}` of message {number} {lost(kind, value)}"
                    raise Unread(f"{cause}; use `content`, `tool_calls` or `weight`", f"message.{key}")
        unread = {
            key: value for key, value in chat.template_args.items() if key not in self._known and value not in EMPTY
        }
        # SmolLM3's names for a system prompt and for tools, which its data sets use.
        if system := unread.pop("custom_instructions", None):
            chat = _with_system(chat, str(system))
        if tools := _xml_tools(unread.pop("xml_tools", [])):
            if chat.tools and chat.tools != tools:
                raise Unread("`tools` and `xml_tools` differ; keep one", "chat_template_kwargs.xml_tools")
            chat = replace(chat, tools=tools)
        if unread:
            raise Unread(
                f"the template does not read the row's argument `{next(iter(unread))}`, which would be lost; "
                "give a template that does as data.chat_template",
                *(f"chat_template_kwargs.{key}" for key in unread),
            )
        return replace(chat, tools=list(map(self._with_schema, chat.tools))) if chat.tools else chat

    def _with_schema(self, tool: Json) -> Json:
        """Many templates read only `parameters.properties`, where xLAM maps the names straight to their types."""
        function = tool["function"]
        for key in function.keys() & {"input_schema", "inputSchema", "parameter_definitions"}:
            raise BadRow(f"the `{key}` of the tool {function['name']} would be lost; call it `parameters`")
        given = function.get("parameters")
        bare = (
            isinstance(given, dict)
            and given
            and "properties" not in given
            and all(type(v) is dict for v in given.values())
        )
        if bare and not self._bare:
            return tool | {"function": function | {"parameters": {"type": "object", "properties": given}}}
        return tool

    def _probe(self, role: str, key: str) -> bool:
        chat = _CHATS[role]
        marked = [
            replace(each, extra=each.extra | {key: marker("field")}) if each.role == role else each for each in chat
        ]
        return self._prober is not None and self._prober.attempt(marked) != self._prober.attempt(chat)


def _xml_tools(value: object) -> list[Json]:
    """SmolLM3 prints each item as it is, so one may be the text of several tools."""
    items = value if isinstance(value, list) else [value]
    try:
        return parse_tools([tool for item in items for tool in (listed(item) if isinstance(item, str) else [item])])
    except BadRow as error:
        raise BadRow(f"`xml_tools`: {error}") from None


def _with_system(chat: Chat, system: str) -> Chat:
    first = chat.messages[0]
    if first.role != "system":
        return replace(chat, messages=[Message("system", system), *chat.messages], context=chat.context + 1)
    if system.strip() not in first.content:
        raise Unread(
            "`custom_instructions` and the system message differ; keep one", "chat_template_kwargs.custom_instructions"
        )
    return chat
