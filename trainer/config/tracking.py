"""The `wandb.*` and `profile.*` keys."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from trainer.config.base import Section


class WandbConfig(Section):
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None


class ProfileConfig(Section):
    steps: list[PositiveInt] = []
    ranks: list[NonNegativeInt] = [0]
