"""Keeps credentials out of what is shared: wandb, the metrics files and the report."""

import os
import re
from functools import cache
from typing import Any

MASK = "***"
# Whole words at the end of a name, so that `packing.tokens` and `eos_token` are not secrets.
_NAME = r"(?:api_?key|access_?key|secret\w*|password|(?:hf|hub|auth|access|session)_token)"
_PATTERNS = [
    r"(://)[^/@\s]+(?=@)",  # user:password@host
    r"(://[^?\s]+\?)\S+",  # a signed address
    rf"(?i)({_NAME}=)\S+",
    r"(\bhf_)[A-Za-z0-9]{30,}",
]


def redact(value: Any, name: str = "") -> Any:
    """A copy of a JSON-like value with anything that looks like a credential masked."""
    if isinstance(value, dict):
        return {key: redact(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if _is_secret(name):
        return MASK
    for variable in filter(_is_secret, os.environ):
        if len(os.environ[variable]) >= 8:
            value = value.replace(os.environ[variable], MASK)
    for pattern in _PATTERNS:
        value = re.sub(pattern, rf"\1{MASK}", value)
    return value


def shareable(config: dict[str, Any]) -> dict[str, Any]:
    """A config without its `slurm` section, whose shell lines can hold anything."""
    return redact({section: values for section, values in config.items() if section != "slurm"})


@cache
def _is_secret(name: str) -> bool:
    return bool(re.search(rf"(?i:{_NAME})$|_(TOKEN|KEY)$", name))
