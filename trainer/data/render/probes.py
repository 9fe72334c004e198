"""What a template does, learnt by rendering made-up chats whose every text is a unique marker."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.data.chat import Message, ToolCall
from trainer.data.render.jinja import Json, Refusal, Template
from trainer.data.render.tokenizing import any_of
from trainer.errors import UserError

MARKER = re.compile(r"zq\w+?qz")


def marker(name: object) -> str:
    return f"zq{name}qz"


def shared(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of a common prefix."""
    return sum(itertools.takewhile(bool, map(str.__eq__, first, second, strict=False)))


def marked_calls(count: int, tag: object = "") -> tuple[ToolCall, ...]:
    """Their ids are nine letters and digits, which Mistral's templates insist on."""
    return tuple(
        ToolCall(marker(f"call{tag}n{n}"), {"key": marker(f"value{tag}n{n}")}, f"call{n:05}") for n in range(count)
    )


QUESTION = Message("user", marker("question"))
ANSWER = Message("assistant", marker("answer"))
FOLLOW_UP = Message("user", marker("followup"))
CALL = Message("assistant", "", tool_calls=marked_calls(1))
RESULT = Message("tool", marker("result"), extra={"tool_call_id": "call00000", "name": CALL.tool_calls[0].name})


_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL: Json = {
    "type": "function",
    "function": {"name": marker("tool"), "description": "A tool.", "parameters": _PARAMETERS},
}


class Switch(NamedTuple):
    """The template argument that turns thinking on and off."""

    name: str
    on: Any
    off: Any


SWITCHES = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("thinking_mode", "thinking", "chat"),
    Switch("reasoning_effort", "high", "none"),
)


class Prober:
    """Finds a template's message forms, its thinking switch and the tokens that end its turns."""

    def __init__(self, template: Template, args: Json, added: Iterable[str], eos: Iterable[str]) -> None:
        self.template, self._args, self._eos = template, args, set(eos)
        self._tools = self._accepted_tools()
        self._choose_forms()
        self.switch, self.default_thinking = self._find_switch()
        chats = [QUESTION, ANSWER], [QUESTION, ANSWER, FOLLOW_UP], [QUESTION, CALL], [QUESTION, CALL, RESULT]
        self.sample = "".join(self.attempt(chat, prompt=chat[-1].role != "assistant") for chat in chats)
        self._added = re.compile(any_of(token for token in added if token.strip() and token in self.sample))
        # GLM writes nothing after a reply: the model stops by opening the next message.
        self.open_ended = not self._after([QUESTION, ANSWER]).strip()
        self.answer_stop = self._find_answer_stop()
        self.call_stop = self._find_call_stop()
        self.stops = list(dict.fromkeys(filter(None, (self.answer_stop, self.call_stop))))
        # What ends a reply once it is history, where gpt-oss writes another token than it stops with.
        self.history_stops = self.stops + self._added.findall(self._between([QUESTION, ANSWER, FOLLOW_UP]))[:1]

    def args(self, thinking: bool, own: Json | None = None) -> Json:
        """The template arguments for a mode, with a row's own."""
        args = self._args | (own or {})
        if self.switch:
            args[self.switch.name] = self.switch.on if thinking else self.switch.off
        return args

    def render(self, messages: list[Message], prompt: bool, args: Json | None = None) -> str:
        converted = [self.template.message(message) for message in messages]
        return self.template.render(converted, self.tools_for(messages), self._args if args is None else args, prompt)

    def tools_for(self, messages: list[Message]) -> list[Json] | None:
        """Some templates write calls only when there are tools."""
        return self._tools if any(message.tool_calls for message in messages) else None

    def prints_bare_parameters(self) -> bool:
        """Whether a tool's parameters are shown if they are not under `properties`."""
        function = TOOL["function"] | {"parameters": {marker("parameter"): {"type": "string"}}}
        try:
            text = self.template.render(
                [self.template.message(QUESTION)], [TOOL | {"function": function}], self._args, True
            )
        except Refusal:
            return False
        return marker("parameter") in text

    def unwritten_prompt(self, thinking: bool) -> str:
        """The end of the generation prompt that a finished turn lacks, such as R1-Distill's `<think>`."""
        prompt = self.attempt([QUESTION], True, self.args(thinking)).partition(QUESTION.content)[2]
        finished = self.attempt([QUESTION, ANSWER], False, self.args(thinking)).partition(QUESTION.content)[2]
        units = [re.findall(r"<[^<>]*>|.", text, re.DOTALL) for text in (prompt, finished)]
        return "".join(units[0][shared(*units) :])

    def generation_prompt(self, thinking: bool) -> str:
        """What `add_generation_prompt` appends after a user's message."""
        texts = [self.attempt([QUESTION], prompt, self.args(thinking)) for prompt in (True, False)]
        return texts[0][shared(*texts) :]

    def attempt(self, messages: list[Message], prompt: bool = False, args: Json | None = None) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.render(messages, prompt, args)
        except Refusal:
            return ""

    def _after(self, messages: list[Message]) -> str:
        """What the template writes after the last marker."""
        return MARKER.split(self.attempt(messages))[-1]

    def _between(self, messages: list[Message]) -> str:
        """What the template writes between a reply's last marker and the next message."""
        before, found, _ = self.attempt(messages, True).partition(messages[-1].content)
        return MARKER.split(before)[-1] if found else ""

    def _accepted_tools(self) -> list[Json] | None:
        try:
            self.template.render([self.template.message(QUESTION)], [TOOL], self._args, prompt=True)
        except Refusal:
            return None
        return [TOOL]

    def _choose_forms(self) -> None:
        self.template.content_as_parts = ANSWER.content not in self.attempt([QUESTION, ANSWER])
        if not {QUESTION.content, ANSWER.content} <= set(MARKER.findall(self.attempt([QUESTION, ANSWER]))):
            self.template.content_as_parts = False
            try:
                cause = f"it writes {MARKER.sub('...', self.render([QUESTION, ANSWER], False))[:80]!r}"
            except Refusal as refusal:
                cause = str(refusal)
            raise UserError(
                f"The chat template cannot render a question and its answer ({cause}). "
                "Check data.template_args, or give another template as data.chat_template."
            )
        arguments, written = CALL.tool_calls[0].arguments, self.attempt([QUESTION, CALL])
        self.template.arguments_as_text = arguments["key"] not in written or repr(arguments) in written

    def _find_switch(self) -> tuple[Switch | None, bool | None]:
        for switch in SWITCHES:
            others = {name: value for name, value in self._args.items() if name != switch.name}
            default = self.attempt([QUESTION], True, others)
            on, off = (self.attempt([QUESTION], True, {**others, switch.name: v}) for v in (switch.on, switch.off))
            # An unknown effort is printed as given (gpt-oss) or taken for the default (GLM). So "none"
            # is a mode only where the template prints it by default.
            known = switch.name != "reasoning_effort" or (off == default and switch.off in off)
            if on and off and on != off and known:
                return switch, default != off
        return None, None

    def _find_answer_stop(self) -> str:
        ending = self._after([QUESTION, ANSWER])
        tokens = self._added.findall(ending)
        if self.open_ended:
            tokens = self._added.findall(self._between([QUESTION, ANSWER, FOLLOW_UP]))[:1]
        elif ending == MARKER.split(self.attempt([QUESTION], True))[-1]:
            tokens = tokens[:1]  # the rest is a generation prompt, which this template always appends
        if not tokens:
            raise UserError(
                f"The chat template ends a reply with {ending!r}, which holds no special token of this "
                "tokenizer, so the model could not learn to stop. Give a template that ends replies with "
                "{{ eos_token }} as data.chat_template, or set data.renderer=role_colon."
            )
        return ([token for token in tokens if token in self._eos] or tokens)[-1]

    def _find_call_stop(self) -> str | None:
        if CALL.tool_calls[0].name not in self.attempt([QUESTION, CALL]):
            return None
        ending = self._after([QUESTION, CALL])
        tokens = self._added.findall(ending)
        if self.open_ended:
            following = self._between([QUESTION, CALL, RESULT]).partition(ending.strip() or "\0")
            return next(iter(self._added.findall(following[2] or following[0])), None)
        known = [token for token in tokens if token in self._eos or token == self.answer_stop]
        if known:
            return known[-1]
        # A token that also separates two calls is their closing bracket, and cannot stop the model.
        twice = self.attempt([QUESTION, replace(CALL, tool_calls=marked_calls(2))]).partition(QUESTION.content)[2]
        last = tokens[-1] if tokens and ending.rstrip().endswith(tokens[-1]) else None
        return last if last and twice.count(last) < 2 else None
