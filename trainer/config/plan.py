"""The `plan.*` keys."""

import re

from pydantic import PositiveInt, field_validator

from trainer.config.base import Section
from trainer.errors import suggest
from trainer.hardware import GPUS


def size_in_bytes(text: str) -> int:
    """A card's size, or 0 if the text is none. Cards sold as "48 GB" hold 48 GiB, so both units mean that."""
    size = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?(?:g|gb|gib)?", text.lower())
    return int(float(size[1]) * 2**30) if size else 0


class PlanConfig(Section):
    gpu: str = "h100"
    gpus: PositiveInt = 1
    gpus_per_node: PositiveInt = 8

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
