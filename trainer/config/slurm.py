"""The `slurm.*` keys."""

import re
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from trainer.config.base import Section

SHELL_KEYS = {"setup", "options", "srun_options", "python"}  # free text, which may hold credentials


class SlurmConfig(Section):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    time: str | None = None
    nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 1
    gpu_type: str | None = None
    cpus_per_gpu: PositiveInt = 8
    memory: str | None = None
    options: list[str] = []
    setup: list[str] = []
    srun_options: list[str] = []
    python: list[str] | None = Field(default=None, min_length=1)
    requeue: bool = True
    max_chained_jobs: PositiveInt = 10
    max_stalled_starts: PositiveInt = 5
    margin_seconds: NonNegativeFloat = 60.0

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, value: Any) -> Any:
        # YAML reads a bare 12:00:00 as the number 43200, which SLURM would take for minutes.
        if value is None or (isinstance(value, str) and re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", value)):
            return value
        raise ValueError(f'it was read as {value!r}. Write "HOURS:MM:SS" or "DAYS-HH:MM:SS", with the quotes in YAML')

    @field_validator("options", "srun_options")
    @classmethod
    def _check_options(cls, values: list[str]) -> list[str]:
        for value in values:
            if not re.fullmatch(r"--[a-z][\w-]*(=.*)?", value):
                raise ValueError(f"{value!r} is not one long option. Write each as --NAME or --NAME=VALUE")
        return values
