"""The settings of rendering, and which turns they train in which mode."""

import datetime
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.data.chat import BadRow, Chat


@dataclass(frozen=True)
class RenderOptions:
    renderer: Literal["chat_template", "role_colon"] = "chat_template"
    chat_template: str | None = None  # a template's text, which replaces the model's
    thinking: Literal["auto", "on", "off"] = "auto"
    train_on: Literal["assistant", "last", "all"] = "assistant"
    template_args: dict[str, Any] = field(default_factory=dict)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    legacy_reading: bool = False

    @property
    def forced_thinking(self) -> bool | None:
        return None if self.thinking == "auto" else self.thinking == "on"

    def trained_turns(self, chat: Chat) -> list[int]:
        """The indices of the assistant messages to train."""
        if self.train_on == "all" and not all(message.trained for message in chat.messages):
            raise BadRow("a message has `weight: 0`, but data.train_on=all trains every token; change one")
        first = 0 if self.train_on == "all" else chat.context
        turns = [i for i, each in enumerate(chat.messages) if i >= first and each.role == "assistant" and each.trained]
        if not turns:
            raise BadRow("it has no assistant message to train")
        if self.train_on == "last":
            turns = turns[-1:]
        if turns[0] == 0:
            raise BadRow("message 1 is the assistant's, with no prompt; add one, or give it `weight: 0`")
        for index in turns:
            message = chat.messages[index]
            if not (message.content.strip() or message.reasoning or message.tool_calls):
                raise BadRow(f"message {index + 1} is an empty answer; remove it, or give it `weight: 0`")
        return turns


def thinking_mode(chat: Chat, index: int, forced: bool | None) -> bool:
    """Whether the turn at `index` is rendered with thinking on."""
    reasons = bool(chat.messages[index].reasoning)
    if reasons and forced is False:
        raise BadRow(
            f"message {index + 1} has reasoning, but data.thinking, a template argument or the row's flag turns "
            "thinking off; correct that one, as with data.thinking=auto, or remove the reasoning"
        )
    return reasons or bool(forced)
