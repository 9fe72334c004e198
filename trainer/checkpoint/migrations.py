"""Brings settings that an earlier version stored up to today's schema, as they are read. No file is rewritten.

To rename a key, add it to `RENAMED`. If a new key's default would change what an older run does, add it to `ADDED`.
"""

import copy
from typing import Any

Values = dict[str, Any]

RENAMED: dict[str, str] = {}  # a dotted key -> its next name, oldest first
ADDED: Values = {"data.legacy_reading": True}  # a dotted key -> what a config without it meant


def migrated(record: Values) -> Values:
    """A checkpoint's contents, or the record of a run or of an export."""
    record = copy.copy(record)
    if "config" not in record:  # an export's record has some sections of the config at its top
        return _renamed(record)
    record["config"] = _renamed(record["config"])
    for key, value in ADDED.items():
        section, leaf = _place(record["config"], key)
        section.setdefault(leaf, value)
    if "heritage" in record:
        record["heritage"] = _renamed(record["heritage"])
    if "run" in record:
        record["run"] = migrated(record["run"])
    return record


def _renamed(values: Values) -> Values:
    values = copy.deepcopy(values)
    for old, new in RENAMED.items():
        source, leaf = _place(values, old, create=False)
        if leaf in source:
            target, name = _place(values, new)
            target[name] = source.pop(leaf)
    return values


def _place(values: Values, key: str, create: bool = True) -> tuple[Values, str]:
    """The section that holds a dotted key, and the key's name in it."""
    *sections, leaf = key.split(".")
    for name in sections:
        values = values.setdefault(name, {}) if create else values.get(name, {})
    return values, leaf
