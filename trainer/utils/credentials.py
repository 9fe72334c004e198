"""What is stored must stay usable, so `masked` hides nothing else; `redact` is for what is shared."""

import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

MASKED = "***(masked)"  # unlike a bare ***, no real setting holds it, so a masked value can be refused
# Whole words at the end of a name, so that `packing.tokens` and `eos_token` are not secrets.
_NAME = (
    r"(?:(?i:(?:api|access|private)[_-]?key|secret(?!ar[iy])\w*|passw(?:or)?d|passphrase|credentials?"
    r"|authorization|(?:hf|hub|api|auth|access|bearer|refresh|session)[_-]?token)|_TOKEN)"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|(?!\.\.\.|\*\*\*|[{\[])\S+)"""  # NAME=... is advice, and *** is masked already
# In each, the credential follows the first group.
_PATTERNS = [
    r"(://)[^/\s]+(?=@)",  # user:password@host
    r"(?i)([?&](?:[\w-]*[_-])?(?:key|token|sig|signature|credential)=)[^&\s]+",  # a signed address
    rf"({_NAME}=){_VALUE}",
    rf"""([{{,]\s*["']?[\w-]*{_NAME}["']?\s*:\s*+){_VALUE}""",  # in JSON, or in one of Hydra's dictionaries
    r"(\bBearer )(?=\S*\d)[\w.~+/=-]{8,}",
    r"(\bhf_)[A-Za-z0-9]{30,}",
    r"(\bsk-)(?=\S*\d)[\w-]{20,}",
]
_SHORTEST_VARIABLE = 16  # a shorter password may be an ordinary word
MASK = "***"


def masked(value: Any) -> Any:
    """A copy of a JSON-like value, with the credentials in its text and the values of secret keys masked."""
    return masking(value, masked_text, MASKED)


def masking(value: Any, mask_text: Callable[[str], str], mask: str, secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: masking(item, mask_text, mask, secret or is_secret(str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masking(item, mask_text, mask, secret) for item in value]
    if secret and value not in (None, True, False, ""):
        return mask
    return mask_text(value) if isinstance(value, str) else value


def masked_text(text: str) -> str:
    for name in filter(is_secret, os.environ):
        if len(value := os.environ.get(name, "")) >= _SHORTEST_VARIABLE and not value.startswith("/"):
            text = text.replace(value, MASKED)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\1{MASKED}", text)
    return text


def holds_credential(assignment: str) -> bool:
    """For KEY=VALUE, as in an override or an option. A reference to an environment variable holds none."""
    key, _, value = assignment.partition("=")
    named = dict.fromkeys(key.split("."), value)
    return masked(named) != named and not re.fullmatch(r"""["']?\$\{oc\.env:\w+\}["']?""", value)


@cache
def is_secret(name: str) -> bool:
    return bool(re.search(rf"{_NAME}$|^(?i:token|auth)$", name))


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
