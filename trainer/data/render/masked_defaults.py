"""Keeps credentials out of the defaults that `with_defaults` puts in a stored or exported chat template."""

import ast
import re
from typing import Any

from trainer.errors import UserError
from trainer.utils.credentials import MASKED, masked

_DEFAULT = re.compile(r"^(\{% set (?P<name>\w+) = (?P=name) if (?P=name) is defined else )(?P<value>.*) %\}$", re.M)


def mask_defaults(template: str) -> str:
    return _DEFAULT.sub(_mask, template)


def masked_arguments(template: str) -> list[str]:
    """The arguments whose defaults are masked, so that the template's caller has to give them."""
    return list(dict.fromkeys(line["name"] for line in _DEFAULT.finditer(template) if MASKED in line["value"]))


def check_unmasked(template: str, args: dict[str, Any]) -> None:
    """Rendering with a mask would give other tokens than were trained on."""
    values = dict.fromkeys(masked_arguments(template), MASKED) | args
    if names := [name for name, value in values.items() if MASKED in repr(value)]:
        raise UserError(
            f"The chat template reads {', '.join(names)}, which held a credential in training and was stored masked. "
            f"Give the whole value again: {' '.join(f'+data.template_args.{name}=...' for name in names)}"
        )


def _mask(line: re.Match[str]) -> str:
    try:
        value = {line["name"]: ast.literal_eval(line["value"])}
    except (ValueError, SyntaxError, TypeError):  # an expression of the template's own
        return line[0]
    return line[0] if masked(value) == value else f"{line[1]}{masked(value)[line['name']]!r} %}}"
