"""Errors that are reported as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can fix. The message says what was wrong, where, and what to do."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a mistyped one."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?" if nearest else ""
