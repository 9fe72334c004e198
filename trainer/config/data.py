"""The `data.*` keys."""

from typing import Literal

from pydantic import Field, PositiveInt

from trainer.config.base import Section, Switch


class DataConfig(Section):
    path: str | None = None
    eval_path: str | None = None
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    max_length: PositiveInt = 4096
    thinking: Switch = "auto"
    shuffle: bool = True
    renderer: Literal["chat_template", "role_colon"] = "chat_template"
    chat_template: str | None = None
    date: str | None = None
