"""The `chat_template` renderer: a chat's turns as text, under the model's own template."""

import functools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.data.chat import BadRow, Chat, Message
from trainer.data.render.jinja import Json, Template, check_unmasked, mask_defaults, with_defaults
from trainer.data.render.options import RenderOptions, thinking_mode
from trainer.data.render.probes import MARKER, TOOL, Prober, marked_calls, marker, shared
from trainer.data.render.replies import Prompt, Replies
from trainer.data.render.row_fields import RowFields
from trainer.data.render.tokenizing import any_of
from trainer.data.render.turns import Draft
from trainer.data.render.written_calls import WrittenCalls
from trainer.errors import UserError

logger = logging.getLogger(__name__)

_REMEDY = "change the row, or give another template as data.chat_template"
# For each message: its role, whether it has text, and its number of calls.
Outline = tuple[tuple[str, bool, int], ...]


class Templated:
    def __init__(self, tokenizer: Any, options: RenderOptions, eos_ids: Sequence[int]) -> None:
        self._options = options
        self._ids: dict[str, int] = tokenizer.get_added_vocab()
        eos = [token for token, id_ in self._ids.items() if id_ in eos_ids or id_ == tokenizer.eos_token_id]
        self._template = Template(tokenizer, options)
        check_unmasked(self._template.source, options.template_args)
        self._prober = Prober(self._template, options.template_args, self._ids, eos)
        self._replies = Replies(self._prober, options.legacy_reading)
        self._fields, self._calls = RowFields(self._prober), WrittenCalls(self._prober)
        self._any_stop = re.compile(any_of([*self._prober.stops, *eos]))
        self._lost = functools.lru_cache(1024)(self._find_lost)
        try:
            self._forced = self._asked(options.template_args, options.forced_thinking)
        except BadRow as error:
            raise UserError(f"data.template_args: {error}.") from None
        if options.forced_thinking not in (None, self._forced):
            raise UserError(f"data.template_args contradicts data.thinking={options.thinking}. Remove one.")
        self.sample = self._prober.sample
        self.template = mask_defaults(with_defaults(self._template.source, options.template_args))
        self.stop_token_ids = [self._ids[stop] for stop in self._prober.stops]
        self.stop_strings: list[str] = []
        self.uses_date = "strftime_now" in self._template.names
        self.default_thinking = self._prober.default_thinking

    def read(self, chat: Chat) -> Chat:
        return self._calls.read(self._fields.read(chat))

    def drafts(self, chat: Chat) -> Iterator[Draft]:
        turns = self._options.trained_turns(chat)
        messages = [self._template.message(message) for message in chat.messages]
        forced = self._asked(chat.template_args, self._forced)
        everything = self._options.train_on == "all"
        previous = None
        for index in turns:
            thinking = thinking_mode(chat, index, forced)
            try:
                prompt = self._prompt(chat, messages[:index], thinking)
            except BadRow as error:
                roles = ", ".join(dict.fromkeys(map(_describe, chat.messages[:index])))
                raise BadRow(f"the messages before message {index + 1} ({roles}): {error}; {_REMEDY}") from None
            target, stop = self._target(prompt, chat.messages[index], index)
            seen = self._seen(chat, prompt, previous) if everything else []
            yield Draft([prompt.text], [target], [self._ids[stop]], thinking, seen)
            previous = index
        if everything and turns[-1] + 1 < len(messages):  # messages after the last reply
            prompt = self._prompt(chat, messages, thinking, generate=False)
            yield Draft([prompt.text.rstrip()], [], [], thinking, self._seen(chat, prompt, previous, False))
        self._check_context(chat, turns)

    def _asked(self, args: Json, otherwise: bool | None) -> bool | None:
        """The mode that template arguments ask for."""
        switch = self._prober.switch
        if switch is None or switch.name not in args:
            return otherwise
        if (value := args[switch.name]) not in (switch.on, switch.off):
            raise BadRow(f"the template argument {switch.name} is {value!r}; use {switch.on!r} or {switch.off!r}")
        return value == switch.on

    def _prompt(self, chat: Chat, messages: list[Json], thinking: bool, generate: bool = True) -> Prompt:
        args = self._prober.args(thinking, chat.template_args)
        return Prompt(self._template.render(messages, chat.tools, args, generate), messages, chat.tools, args, thinking)

    def _target(self, prompt: Prompt, message: Message, index: int) -> tuple[str, str]:
        for text in (message.content, message.reasoning, *map(repr, message.tool_calls)):
            if stop := self._any_stop.search(text):
                raise BadRow(f"message {index + 1} holds {stop[0]}, which would stop the model early; remove it")
        try:
            return self._replies.target(prompt, message)
        except BadRow as error:
            where = _describe(message)
            if not message.tool_calls and prompt.messages[-1]["role"] == "tool":
                where += ", after tool_calls"
            raise BadRow(f"message {index + 1} ({where}): {error}; {_REMEDY}") from None

    def _seen(self, chat: Chat, prompt: Prompt, previous: int | None, generate: bool = True) -> list[str]:
        """The context up to the end of the previous reply, in whatever form the template now gives that."""
        if previous is None:
            return []
        messages, before = list(prompt.messages), prompt.text
        if previous + 1 < len(messages):
            following = chat.messages[previous + 1]
            messages[previous + 1] = self._template.message(
                Message(following.role, marker("new"), extra=following.extra)
            )
            marked = self._template.render(messages, prompt.tools, prompt.args, generate)
            before = before[: shared(before, marked.partition(marker("new"))[0])]
        ends = [before.rfind(stop) + len(stop) for stop in self._prober.history_stops if stop in before]
        return [before[: max(ends, default=len(before))]]

    def _check_context(self, chat: Chat, turns: list[int]) -> None:
        messages = chat.messages[: turns[-1]]
        outline = tuple((m.role, bool(m.content.strip()), len(m.tool_calls)) for m in messages)
        if lost := self._lost(outline, tuple(turns), bool(chat.tools)):
            raise BadRow(f"the chat template drops {lost}; {_REMEDY}")
        for message in chat.messages:
            for key in message.extra:
                if key not in self._template.source and message.role != "tool":
                    warn_unused(key)

    def _find_lost(self, outline: Outline, turns: tuple[int, ...], has_tools: bool) -> str | None:
        """A part of a chat with this outline that reaches no turn's context.

        An earlier reply's reasoning and text are not looked for: templates drop them on purpose.
        """
        tools = [TOOL] if has_tools else None
        wanted = {marker("tool"): "`tools`"} if has_tools else {}
        messages, calls = [], iter(marked_calls(0))
        for index, (role, speaks, count) in enumerate(outline):
            answered = next(calls, None) if role == "tool" else None
            extra = {"tool_call_id": answered.id, "name": answered.name} if answered else {}
            message = Message(role, marker(index) * speaks, tool_calls=marked_calls(count, index), extra=extra)
            messages.append(self._template.message(message))
            if role == "assistant":
                calls = iter(message.tool_calls)
                wanted |= {c.arguments["key"]: f"the tool_calls of message {index + 1}" for c in message.tool_calls}
            elif speaks:
                wanted[marker(index)] = f"message {index + 1} ({role})"
        for turn in reversed(turns):
            text = self._template.render(messages[:turn], tools, self._prober.args(False), prompt=True)
            for found in MARKER.findall(text):
                wanted.pop(found, None)
            if not wanted:
                return None
        return next(iter(wanted.values()))


def _describe(message: Message) -> str:
    fields = {"reasoning": message.reasoning, "content": message.content, "tool_calls": message.tool_calls}
    if not (message.reasoning or message.tool_calls):
        return message.role
    return f"{message.role} with {' and '.join(name for name, value in fields.items() if value)}"


@functools.cache
def warn_unused(key: str) -> None:
    logger.warning("Messages have the key %r, which the template does not read: it is not trained on.", key)
