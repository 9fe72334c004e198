"""Tools, calls and results that a row writes as text, moved to the fields that a template reads."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer.data.chat import BadRow, Chat, Message, Unread, parse_calls, parse_tools
from trainer.data.read.spellings import are_calls, listed, literal
from trainer.data.render.probes import CALL, QUESTION, Prober

_CALL = re.compile(r"<(tool_?call)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
_LISTING = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
_OTHER_CALL = re.compile(
    r"^\s*(<(tool|function)_?calls?>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>)", re.IGNORECASE | re.MULTILINE
)
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")
_ABOUT_FORM = re.compile(r"</?(tools|tool_?call|tool_response)>|json schema for each tool call", re.IGNORECASE)


class WrittenCalls:
    def __init__(self, prober: Prober) -> None:
        self._wraps_results = "<tool_response>" in prober.sample
        written = prober.attempt([QUESTION, CALL]).partition(QUESTION.content)[2]
        opening, name, _ = written.partition(CALL.tool_calls[0].name)
        self._writes_calls = bool(name)  # SmolLM3 lists tools, and leaves it to the content to hold the calls
        own = _OTHER_CALL.search(opening.replace(">", ">\n").replace("<", "\n<"))
        self._own_form = opening[opening.find(own[1]) :] if own and name else None

    def read(self, chat: Chat) -> Chat:
        """A chat with no tools of its own, whose prompt says how to write calls, is left to that prompt."""
        has_results = any(message.role == "tool" for message in chat.messages)
        if not (chat.tools or has_results):
            return chat
        prompts = (message.content for message in chat.messages if message.role in ("system", "user"))
        convert = self._writes_calls and bool(chat.tools or not any(map(_ABOUT_FORM.search, prompts)))
        groups = []
        for number, message in enumerate(chat.messages, 1):
            try:
                groups.append(list(self._messages(message, chat, convert)))
            except Unread:
                raise
            except BadRow as error:
                raise BadRow(f"message {number}: {error}") from None
        messages = [message for group in groups for message in group]
        return replace(chat, messages=messages, context=sum(map(len, groups[: chat.context])))

    def _messages(self, message: Message, chat: Chat, convert: bool) -> Iterator[Message]:
        text = message.content
        if message.role == "system" and chat.tools and _LISTING.search(text):
            if rest := _without_tools(text, chat):
                yield replace(message, content=rest)
        elif message.role == "assistant":
            yield self._reply(message, chat, convert)
        elif (
            (convert or (self._wraps_results and message.role == "tool"))
            and (results := _RESULT.findall(text))
            and not _RESULT.sub("", text).strip()
        ):
            yield from (replace(message, role="tool", content=result.strip()) for result in results)
        else:
            yield message

    def _reply(self, message: Message, chat: Chat, convert: bool) -> Message:
        text = message.content.strip()
        if chat.tools and text.startswith(("[", "{")) and are_calls(whole := _parsed(text)):
            return _with_calls(message, "", [whole])
        if not convert:
            return message
        blocks = list(_CALL.finditer(text))
        calls = [_parsed(block[2]) for block in blocks]
        if blocks and all(are_calls(call) or (isinstance(call, dict) and list(call) == ["name"]) for call in calls):
            if _CALL.sub("", text[blocks[0].start() :]).strip():
                raise BadRow("it has text after a <tool_call>, where no template writes any; move it before the call")
            return _with_calls(message, text[: blocks[0].start()].rstrip(), calls)
        python = re.fullmatch(r"\[?([\w.]+)\(.*\)\]?", text, re.DOTALL)
        own = self._own_form and self._own_form in text and not self._own_form.endswith('"')
        if (_OTHER_CALL.search(text) and not own) or (python and python[1] in chat.tool_names):
            raise BadRow(
                "it writes a call as text that is neither valid JSON nor the template's form; use `tool_calls`"
            )
        if text == "[]" and not any(each.role == "tool" for each in chat.messages):
            raise BadRow("it is an empty list of calls; write what the assistant should say instead")
        return message


def _parsed(text: str) -> Any:
    try:
        return literal(text)
    except BadRow:
        return None


def _with_calls(message: Message, content: str, written: list[Any]) -> Message:
    calls = tuple(call for each in written for call in parse_calls(each))
    given = [(call.name, call.arguments) for call in message.tool_calls]
    if given and given != [(call.name, call.arguments) for call in calls]:
        raise BadRow("it has different calls in `tool_calls` and in its text; keep one")
    return replace(message, content=content, tool_calls=message.tool_calls or calls)


def _without_tools(system: str, chat: Chat) -> str:
    """The template lists the tools and says how to call them, so the system prompt must not, in another form."""
    for listing in _LISTING.findall(system):
        try:
            same = {tool["function"]["name"] for tool in parse_tools(listed(listing))} <= chat.tool_names
        except BadRow:
            same = False
        if not same:
            raise Unread("the system prompt's <tools> are not those of the row; keep one list", "tools")
    rest = _CALL.sub("<tool_call>", _LISTING.sub("<tools>\n", system))
    return "".join(sentence for sentence in _SENTENCE_END.split(rest) if not _ABOUT_FORM.search(sentence)).strip()
