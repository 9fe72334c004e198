"""The `plan.*` keys."""

import re

from pydantic import PositiveInt, field_validator

from trainer.config.base import Section
from trainer.errors import suggest
from trainer.utils.gpus import GPUS


def size_in_bytes(text: str, bare: str = "g") -> int:
    """0 if the text is no size. Memory sold as "48 GB" holds 48 GiB, so both units mean that."""
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?)?", text.lower())
    return int(float(size[1]) * 1024 ** ("kmgt".index(size[2] or bare) + 1)) if size else 0


class PlanConfig(Section):
    gpu: str = "h100"
    gpus: PositiveInt = 1
    gpus_per_node: PositiveInt = 8
    host_memory: str | None = None

    @field_validator("host_memory")
    @classmethod
    def _check_host_memory(cls, value: str | None) -> str | None:
        if value is None or size_in_bytes(value):
            return value
        raise ValueError(f"'{value}' is not a size. Give a node's memory, such as 512GB or 2TB")

    @field_validator("gpu")
    @classmethod
    def _check_gpu(cls, value: str) -> str:
        known = [*GPUS, "cpu"]
        if value.lower() in known or size_in_bytes(value):
            return value.lower()
        raise ValueError(
            f"there is no GPU '{value}'. {suggest(value.lower(), known)} "
            f"Give a size such as 48GB, or one of {', '.join(known)}"
        )
