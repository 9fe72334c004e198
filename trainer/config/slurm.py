"""The `slurm.*` keys."""

import re
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from trainer.config.base import Section

SHELL_KEYS = {"setup", "options", "srun_options", "python"}  # free text, which may hold credentials


class SlurmConfig(Section):
    account: str | None = None
    """sbatch's `--account`."""
    partition: str | None = None
    """sbatch's `--partition`."""
    qos: str | None = None
    """sbatch's `--qos`."""
    time: str | None = None
    """The time limit: `"HOURS:MM:SS"` or `"DAYS-HH:MM:SS"`, with the quotes in YAML."""
    nodes: PositiveInt = 1
    """Nodes to ask for."""
    gpus_per_node: NonNegativeInt = 1
    """GPUs on each node. 0 asks for none, as when `slurm.options` holds a `--gres`."""
    gpu_type: str | None = None
    """The cluster's name for the GPU, such as `h100`."""
    cpus_per_gpu: PositiveInt = 8
    """CPU cores for each GPU."""
    memory: str | None = None
    """For each node, such as `500G`; `0` is all of it, and `default` the cluster's default. Unset: as planned."""
    options: list[str] = []
    """More sbatch options, each `--NAME` or `--NAME=VALUE`. They take precedence over the keys above."""
    setup: list[str] = []
    """Bash lines run on the first node before `srun`. All ranks get their exports; a failing line fails the job."""
    srun_options: list[str] = []
    """More srun options."""
    python: list[str] | None = Field(default=None, min_length=1)
    """The command that starts Python on each node, such as a container's. Unset: the job's own Python."""
    requeue: bool = True
    """Requeue a job that is pre-empted or out of time; `false` submits a chain of new jobs instead."""
    max_chained_jobs: PositiveInt = 10
    """The longest chain, counting its first job."""
    max_stalled_starts: PositiveInt = 5
    """How many starts in a row may end with no newer checkpoint, and no more of DPO's reference scored."""
    margin_seconds: NonNegativeFloat = 60.0
    """Spare time before the time limit, on top of the measured time of a step and two saves."""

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
