"""The `role_colon` renderer: plain text with no special tokens, for base models."""

from collections.abc import Iterator
from typing import Any

from trainer.data.chat import BadRow, Chat
from trainer.data.render.chat_template import warn_unused
from trainer.data.render.options import RenderOptions, thinking_mode
from trainer.data.render.replies import inline
from trainer.data.render.row_fields import RowFields
from trainer.data.render.turns import Draft
from trainer.errors import UserError

_MARKER = "User:"
_STOP = "\n\n" + _MARKER
_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class RoleColon:
    template = _TEMPLATE
    uses_date = False
    default_thinking: bool | None = None

    def __init__(self, tokenizer: Any, options: RenderOptions) -> None:
        if options.chat_template is not None or options.template_args:
            raise UserError(
                "data.renderer=role_colon uses no template. Remove data.chat_template and "
                "data.template_args, or set data.renderer=chat_template."
            )
        self._options = options
        self.read = RowFields(None).read
        self._start = [tokenizer.bos_token] if tokenizer.bos_token else []
        self._eos = tokenizer.eos_token
        self.sample = "".join(self._start)
        self.stop_token_ids: list[int] = []
        self.stop_strings = [_STOP]

    def drafts(self, chat: Chat) -> Iterator[Draft]:
        self._check(chat)
        texts = list(self._start)
        for message in chat.messages:
            texts += [f"{message.role.capitalize()}:", f" {message.content}\n\n"]
        seen: list[str] = []
        for index in self._options.trained_turns(chat):
            thinking = thinking_mode(chat, index, self._options.forced_thinking)
            reply = f" {inline(chat.messages[index])}\n\n"
            for stop in (_STOP, self._eos):
                if stop and stop in reply:
                    raise BadRow(f"message {index + 1} holds {stop!r}, which would stop the model early; remove it")
            header = len(self._start) + 2 * index
            yield Draft(texts[: header + 1], [reply, _MARKER], [], thinking, seen)
            if self._options.train_on == "all":
                seen = texts[: header + 2] + [_MARKER] * (texts[header + 2 : header + 3] == [_MARKER])
        if seen and len(seen) < len(texts):  # messages after the last reply
            yield Draft(texts, [], [], thinking, seen)

    def _check(self, chat: Chat) -> None:
        remedy = "use data.renderer=chat_template, with a template that has tools"
        for number, message in enumerate(chat.messages, 1):
            if message.tool_calls or message.role == "tool":
                what = "tool_calls" if message.tool_calls else "tool result"
                raise BadRow(f"role_colon cannot write the {what} of message {number}; {remedy}")
            for key in message.extra:
                warn_unused(key)
        if chat.tools:
            raise BadRow(f"role_colon cannot write `tools`; {remedy}")
