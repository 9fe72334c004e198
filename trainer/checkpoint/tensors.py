"""Flat tensors in PyTorch's distributed checkpoint format, written in chunks by the ranks that hold them."""

import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, WriteItem
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

METADATA = ".metadata"
# All that the pickle in METADATA may name.
ALLOWED = {
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class Chunk:
    """values: [length], the elements from `start` on of the tensor `key`, which has `size` in all."""

    key: str
    size: int
    start: int
    values: Tensor


@dataclass(frozen=True)
class Receipt:
    """What one rank wrote."""

    plan: SavePlan
    results: list[WriteResult]
    checksums: dict[str, str]  # by `_label`


def _label(key: str, start: int) -> str:
    return f"{key}@{start}"


def _checksum(values: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(values.numpy().data)


class _Planner(DefaultSavePlanner):
    def __init__(self, chunks: list[Chunk]) -> None:
        super().__init__()
        self.chunks = {MetadataIndex(chunk.key, [chunk.start]): chunk for chunk in chunks}

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, chunk in self.chunks.items():
            place = ChunkStorageMetadata(torch.Size([chunk.start]), chunk.values.shape)
            data = TensorWriteData(place, TensorProperties(torch.float32), torch.Size([chunk.size]))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.chunks[write_item.index].values


def write_chunks(folder: Path, chunks: list[Chunk], rank: int) -> Receipt:
    """Write this rank's file. It takes no part of any other rank."""
    planner = _Planner(chunks)
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)  # the chunks are on the host already
    plan = writer.prepare_global_plan([planner.create_local_plan()] * (rank + 1))[rank]
    results = writer.write_data(plan, planner).wait()
    return Receipt(plan, results, {_label(chunk.key, chunk.start): _checksum(chunk.values) for chunk in chunks})


class _Index(FileSystemWriter):
    def storage_meta(self) -> None:
        """Left out, because it would hold a path."""


def write_metadata(folder: Path, receipts: list[Receipt]) -> dict[str, str]:
    """Join all ranks' files into one checkpoint. Returns the chunks' checksums."""
    _, metadata = create_default_global_save_plan([receipt.plan for receipt in receipts])
    _Index(folder).finish(metadata, [receipt.results for receipt in receipts])
    return {label: value for receipt in receipts for label, value in receipt.checksums.items()}


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return super().find_class(module, name)


class Tensors:
    """Reads stretches of the stored tensors. Damage raises ValueError or OSError."""

    def __init__(self, folder: Path, checksums: dict[str, str]) -> None:
        self._folder, self._checksums = folder, checksums
        self._last: dict[tuple[str, int], Tensor] = {}  # callers' stretches are often shorter than a chunk
        try:
            self._metadata = _MetadataReader(io.BytesIO((folder / METADATA).read_bytes())).load()
        except pickle.UnpicklingError as error:
            raise ValueError(f"{METADATA} cannot be read: {error}") from None

    def parts(self, key: str, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Elements start..stop, one chunk's share at a time, each with its distance from `start`."""
        for chunk in self._metadata.state_dict_metadata[key].chunks:
            (first,), (length,) = chunk.offsets, chunk.sizes
            low, high = max(start, first), min(stop, first + length)
            if low < high:
                if (key, first) not in self._last:
                    self._last.clear()
                    self._last[key, first] = self._chunk(key, first, length)
                yield low - start, self._last[key, first][low - first : high - first]

    def _chunk(self, key: str, start: int, length: int) -> Tensor:
        place = self._metadata.storage_data[MetadataIndex(key, [start])]
        with (self._folder / Path(place.relative_path).name).open("rb") as file:
            file.seek(place.offset)
            stored = file.read(place.length)
        with suppress(zipfile.BadZipFile, struct.error, NotImplementedError, OverflowError, KeyError, ValueError):
            values = _unpack(stored, length)
            if _checksum(values) == self._checksums[_label(key, start)]:
                return values
        raise ValueError(f"{key} in {place.relative_path} does not match its checksum")


def _unpack(archive: bytes, length: int) -> Tensor:
    """The fp32 values that torch.save wrote: an entry of a ZIP archive, which is not compressed.

    torch.load reports damage and a lack of memory alike, as a RuntimeError. Here the latter is a MemoryError.
    """
    header = zipfile.ZipFile(io.BytesIO(archive)).getinfo("archive/data/0").header_offset
    name, extra = struct.unpack_from("<26xHH", archive, header)  # the lengths of what follows its 30 bytes
    return torch.from_numpy(np.frombuffer(archive, np.float32, length, header + 30 + name + extra).copy())
