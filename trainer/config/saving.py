"""The `checkpoint.*` keys."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from trainer.config.base import Section


class CheckpointConfig(Section):
    every_steps: PositiveInt | None = None
    every_minutes: PositiveFloat | None = 30.0
    keep: PositiveInt = 2
    snapshots: list[Annotated[float, Field(gt=0, le=1)]] = []
