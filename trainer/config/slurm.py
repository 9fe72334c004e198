"""The `slurm.*` keys."""

from trainer.config.base import Section


class SlurmConfig(Section):
    account: str | None = None
