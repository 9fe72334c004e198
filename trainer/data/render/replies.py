"""The text that a model must write for one assistant turn, given its context."""

import functools
from dataclasses import replace
from typing import Literal, NamedTuple

from trainer.data.chat import CLOSE, OPEN, BadRow, Message
from trainer.data.render.jinja import Json
from trainer.data.render.probes import ANSWER, CALL, MARKER, QUESTION, Prober, marked_calls, marker

# How reasoning reaches the target: in the message's field, in think tags in its content, or written by us:
# in think tags, or in the form that the template gives it only beside calls (Gemma 4).
Carrier = Literal["field", "inline", "written", "borrowed"]

_REASONING = marker("reasoning")


class Prompt(NamedTuple):
    """A turn's context, and what it was rendered from."""

    text: str
    messages: list[Json]
    tools: list[Json] | None
    args: Json
    thinking: bool


def inline(message: Message) -> str:
    """A reply with its reasoning in think tags."""
    if not message.reasoning:
        return message.content
    thought = f"{OPEN}\n{message.reasoning}\n{CLOSE}"
    return f"{thought}\n\n{message.content}" if message.content else thought


class Replies:
    def __init__(self, prober: Prober, legacy: bool = False) -> None:
        self._prober, self._template = prober, prober.template
        self._unwritten = functools.cache(prober.unwritten_prompt)
        self._carrier = functools.cache(self._find_carrier)
        self._thought = None if legacy else self._find_thought()

    def target(self, prompt: Prompt, message: Message) -> tuple[str, str]:
        """The target's text, and the stop token that follows it."""
        shape = bool(message.reasoning), bool(message.content.strip()), len(message.tool_calls)
        carrier = self._carrier(*shape, prompt.thinking)
        if isinstance(carrier, BadRow):
            raise BadRow(str(carrier))
        if message.reasoning and prompt.text.rstrip().endswith(CLOSE):
            raise BadRow("the chat template closes the think tag in the prompt, so it cannot have reasoning")
        return self._write(prompt, message, carrier)

    def _find_carrier(self, reasons: bool, speaks: bool, calls: int, thinking: bool) -> Carrier | BadRow:
        """The way to render every turn of one shape, or why there is none.

        Markers make this exact: a real turn's dropped "4" may well appear elsewhere in its target.
        """
        probe = Message("assistant", ANSWER.content * speaks, _REASONING * reasons, marked_calls(calls))
        carriers: list[Carrier] = ["field"]
        if reasons and speaks and not calls:
            carriers += ["borrowed"] if self._thought else ["inline", "written"]
        elif reasons and not isinstance(usual := self._carrier(True, True, 0, thinking), BadRow):
            carriers.append(usual)  # think tags would be foreign to a template that has its own form
        stub = self._stub(self._prober.tools_for([probe]), self._prober.args(thinking), thinking)
        errors = []
        for carrier in carriers:
            try:
                text, _ = self._write(stub, probe, carrier)
                if any(call.arguments["key"] not in text for call in probe.tool_calls):
                    raise BadRow("the chat template drops the arguments of its tool_calls")
                if reasons and MARKER.findall(text)[0] != probe.reasoning:
                    raise BadRow("the chat template would put its reasoning after its tool_calls")
                return carrier
            except BadRow as error:
                errors.append(error)
        return errors[-1]

    def _find_thought(self) -> str | None:
        """What the template writes before a call for its reasoning, if that is not in think tags."""
        try:
            stub = self._stub(self._prober.tools_for([CALL]), self._prober.args(True), True)
            bare, reasoned = (self._continuation(stub, replace(CALL, reasoning=r), "field") for r in ("", _REASONING))
        except BadRow:
            return None
        thought = reasoned.removesuffix(bare) if bare and reasoned and reasoned.endswith(bare) else ""
        return thought if _REASONING in thought and CLOSE not in thought else None

    def _stub(self, tools: list[Json] | None, args: Json, thinking: bool) -> Prompt:
        messages = [self._template.message(QUESTION)]
        return Prompt(self._template.render(messages, tools, args, prompt=True), messages, tools, args, thinking)

    def _write(self, prompt: Prompt, message: Message, carrier: Carrier) -> tuple[str, str]:
        text = self._continuation(prompt, message, carrier)
        if text is None and prompt.text.endswith(self._prober.generation_prompt(prompt.thinking)):
            # The template rewrites history once a reply follows it. A stub has no history to rewrite.
            text = self._continuation(self._stub(prompt.tools, prompt.args, prompt.thinking), message, carrier)
        if text is None:
            raise BadRow("what the chat template writes for it does not continue its own generation prompt")
        _check_survival(message, text)
        return self._split_stop(text, message)

    def _continuation(self, prompt: Prompt, message: Message, carrier: Carrier) -> str | None:
        """What the template writes after the prompt, or None if the finished turn does not begin with it."""
        shown = message
        if carrier != "field":
            shown = replace(message, reasoning="", content=inline(message) if carrier == "inline" else message.content)
        messages = [*prompt.messages, self._template.message(shown)]
        finished = self._template.render(messages, prompt.tools, prompt.args, prompt=False)
        if finished.startswith(prompt.text):
            text = finished[len(prompt.text) :]
            if carrier == "borrowed" and self._thought:
                return self._thought.replace(_REASONING, message.reasoning) + text
            return _with_reasoning(prompt.text, message.reasoning, text) if carrier == "written" else text
        start = prompt.text.removesuffix(self._unwritten(prompt.thinking))
        if (carrier == "written" or not message.reasoning) and finished.startswith(start):
            return _with_reasoning(prompt.text, message.reasoning, finished[len(start) :])
        return None

    def _split_stop(self, text: str, message: Message) -> tuple[str, str]:
        prober = self._prober
        if prober.open_ended:
            stop = prober.call_stop if message.tool_calls else prober.answer_stop
            if stop:
                return text.rstrip(), stop
        else:
            end, stop = max((text.rfind(stop), stop) for stop in prober.stops)
            if end >= 0:
                _check_survival(message, text[:end])
                return text[:end], stop
        raise BadRow("the chat template writes no stop token after it")


def _with_reasoning(context: str, reasoning: str, text: str) -> str:
    """Put reasoning before a reply that the template wrote without it, and close what the prompt opened."""
    if not context.rstrip().endswith(OPEN):
        return inline(Message("assistant", text, reasoning))
    if text.lstrip().startswith(CLOSE):
        return reasoning + text
    return reasoning + (f"\n{CLOSE}\n\n" if context.endswith("\n") else CLOSE) + text


def _check_survival(message: Message, text: str) -> None:
    if any(call.name not in text for call in message.tool_calls):
        some = any(call.name in text for call in message.tool_calls)
        raise BadRow(f"the chat template drops {'some of ' * some}its tool_calls")
    if message.reasoning not in text:
        raise BadRow("the chat template drops its reasoning")
    if message.content.strip() not in text:
        raise BadRow("the chat template drops or changes its content")
