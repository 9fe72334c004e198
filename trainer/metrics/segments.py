"""Reads and mends wandb's offline files.

A kill usually leaves half a record at a file's end. `wandb sync` stops there, and skips every later segment.
"""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

BLOCK = 32768
HEADER = struct.Struct("<IHB")  # checksum, length, kind; the file's own header has this size too
WHOLE, LAST = 1, 4


def records(path: Path) -> Iterator[tuple[Record, int]]:
    """Each complete record, with the offset of its end. The format is LevelDB's log: pieces in blocks."""
    with path.open("rb") as file:
        file.seek(HEADER.size)
        pieces = b""
        while True:
            if (room := -file.tell() % BLOCK) < HEADER.size:
                file.seek(room, os.SEEK_CUR)
            if len(header := file.read(HEADER.size)) < HEADER.size:
                return
            _, length, kind = HEADER.unpack(header)
            if len(piece := file.read(length)) < length or not WHOLE <= kind <= LAST:
                return
            pieces += piece
            if kind in (WHOLE, LAST):
                try:
                    yield Record.FromString(pieces), file.tell()
                except DecodeError:
                    return
                pieces = b""


def mend(path: Path) -> dict[str, float]:
    """Cuts a finished job's file back to whole records, and returns its last point."""
    end, started, last = 0, False, None
    for record, end in records(path):  # noqa: B007
        started |= record.HasField("run")
        last = record.history if record.HasField("history") else last
    if not started:
        path.unlink()
    elif end < path.stat().st_size:
        os.truncate(path, end)
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in last.item} if last else {}
