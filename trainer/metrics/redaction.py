"""Keeps credentials out of what is shared: wandb, the metrics files and the report."""

import os
import re
from typing import Any

from trainer.utils.credentials import MASKED, is_secret, masked_text, masking

MASK = "***"


def redact(value: Any) -> Any:
    """A copy of a JSON-like value. Nothing reads it back, so whatever might be a credential is masked too."""
    return masking(value, _redact_text, MASK)


def shareable(config: dict[str, Any]) -> dict[str, Any]:
    """A config without its `slurm` section, whose shell lines can hold anything."""
    return redact({section: values for section, values in config.items() if section != "slurm"})


def _redact_text(text: str) -> str:
    for name in os.environ:
        if (is_secret(name) or name.endswith("_KEY")) and len(os.environ[name]) >= 8:
            text = text.replace(os.environ[name], MASK)
    return re.sub(r"(://[^?\s]+\?)\S+", rf"\1{MASK}", masked_text(text).replace(MASKED, MASK))
