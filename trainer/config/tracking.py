"""The `wandb.*` and `profile.*` keys."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config.base import Section


class WandbConfig(Section):
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    timeout_seconds: PositiveFloat = 30.0

    @property
    def enabled(self) -> bool:
        return self.mode != "disabled" if self.mode else bool(self.project)


class ProfileConfig(Section):
    steps: list[PositiveInt] = []
    ranks: list[NonNegativeInt] = [0]
