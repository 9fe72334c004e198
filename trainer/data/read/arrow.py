"""Parquet and Arrow files -> rows, without the nulls that one schema for all rows fills in."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.errors import UserError

BATCH = 256
FILE_MAGIC = b"ARROW1"


def read_arrow(path: Path) -> Iterator[dict[str, Any]]:
    try:
        if path.suffix.lower() == ".parquet":
            batches = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False).iter_batches(BATCH)
        else:
            batches = _ipc_batches(pa.OSFile(str(path)))
        for batch in batches:
            restore = _restorer(pa.struct(batch.schema))
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield row | restore(row)  # an empty column stays, so that it can be named
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error} Check that the file is whole.") from None


def _ipc_batches(file: Any) -> Iterator[Any]:
    """Arrow has two formats under one suffix: `datasets` writes streams, and pandas and Polars write files."""
    if file.read_at(len(FILE_MAGIC), 0) != FILE_MAGIC:
        file.seek(0)
        return iter(pa.ipc.open_stream(file))
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """A function that turns a value of this type back into what was written."""
    if isinstance(kind, pa.JsonType):
        return json.loads
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda row: {name: fields[name](value) for name, value in row.items() if value is not None}
    if isinstance(kind, pa.ListType | pa.LargeListType) and not pa.types.is_primitive(kind.value_type):
        restore = _restorer(kind.value_type)
        return lambda items: [item if item is None else restore(item) for item in items]
    return lambda value: value
