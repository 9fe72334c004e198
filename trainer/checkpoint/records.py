"""The JSON records of a finished run and of an export, by which a later command knows that they are whole."""

import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainer.checkpoint.migrations import migrated
from trainer.errors import UserError
from trainer.utils.digests import content_digest, folder_digests
from trainer.utils.files import digest, write_atomically

EXPORT_RECORD, FINISHED = "export.json", "finished.json"
CARD = "README.md"
EDITABLE = (CARD, "config.json", "adapter_config.json", "generation_config.json")  # people do, for serving


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, [json.dumps({"digest": digest(record)} | record, indent=2), "\n"])


def read_record(path: Path) -> dict[str, Any] | None:
    """None if there is no such file, and a ValueError if it is damaged.

    One with no digest has no `checks`: it is from version 0.1.0, or its owner has switched them off.
    """
    if not path.exists():
        return None
    record = json.loads(path.read_bytes())
    if isinstance(record, dict) and "digest" not in record:
        return migrated(record) | {"checks": {}}
    if not isinstance(record, dict) or record.pop("digest") != digest(record):
        raise ValueError("it does not match its checksum")
    return migrated(record)


def write_export_record(folder: Path, record: dict[str, Any], checks: dict[str, Any]) -> None:
    """Call it last: it lists the folder's files, with their checksums."""
    checksums = folder_digests(folder)
    write_record(folder / EXPORT_RECORD, record | {"files": list(checksums), "checks": checks | {"files": checksums}})


def export_damage(
    folder: Path, editable: Collection[str] = (), cache_dir: Path | None = None, only: Collection[str] = ("*",)
) -> str | None:
    """How an export's files that match `only` differ from what was written.

    A file with no checksum, or an editable one, must only parse.
    """
    name = EXPORT_RECORD
    try:
        if (record := read_record(folder / name)) is None:
            return f"{name} is missing"
        for name in (name for name in record["files"] if any(fnmatch(name, pattern) for pattern in only)):
            path, checksum = folder / name, record["checks"].get("files", {}).get(name)
            if not path.exists():
                return f"{name} is missing"
            if checksum and path.name not in editable:
                if content_digest(path, cache_dir) != checksum:
                    return f"{name} does not match its checksum"
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")
    except (ValueError, KeyError, SafetensorError) as error:
        return f"{name} cannot be read ({error})"
    except OSError as error:  # the files may be sound
        raise UserError(f"Cannot read {folder / name}: {error.strerror or error}.") from None
    return None


def export_record(folder: Path) -> dict[str, Any]:
    """It is empty for a folder that Espalier did not write."""
    try:
        return read_record(folder / EXPORT_RECORD) or {}
    except (OSError, ValueError) as error:
        raise damaged_export(folder, f"{EXPORT_RECORD} cannot be read ({error})") from None


def export_check(folder: Path, name: str) -> Any:
    """What the record holds to check an export's `model`, `base` or `adapter` against, or None."""
    return export_record(folder).get("checks", {}).get(name)


def open_export(folder: Path, cache_dir: Path, used: Collection[str]) -> dict[str, Any]:
    """The record, once the files that match `used` have been checked against it. A download holds no others."""
    record = export_record(folder)
    if record and (damage := export_damage(folder, EDITABLE, cache_dir, used)):
        raise damaged_export(folder, damage)
    return record


def damaged_export(folder: Path, damage: str) -> UserError:
    return UserError(
        f"The export in {folder} is damaged: {damage}. Write it again with `trainer export`, or restore it. "
        f"If you changed it on purpose, delete the line with `digest` from its {EXPORT_RECORD}."
    )
