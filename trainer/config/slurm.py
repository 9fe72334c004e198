"""The `slurm.*` keys."""

from pydantic import NonNegativeFloat

from trainer.config.base import Section


class SlurmConfig(Section):
    account: str | None = None
    margin_seconds: NonNegativeFloat = 60.0
