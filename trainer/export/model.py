"""A checkpoint as a whole model: the base's files again, with new values where training changed them.

Each shard keeps the base's header, so keys, shapes and number types cannot drift, and is filled a piece at a time.
"""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.pytorch_utils import Conv1D

from trainer.checkpoint.store import Checkpoint
from trainer.export.files import write_json
from trainer.export.peft_adapter import whole
from trainer.export.rounding import exact_factors, narrow
from trainer.model.weights import BaseWeights, TensorFiles
from trainer.resources.hub import INDEX

PIECE = 2**20  # elements of the base that are held at a time
STORED_PIECE = 2**24  # and of a checkpoint, which is read in chunks of this size
COPY_BYTES = 2**24


def write_model(checkpoint: Checkpoint, base: BaseWeights, folder: Path) -> None:
    names = dict.fromkeys(_changed_by(name) for name in checkpoint.shapes)
    shards = Shards(base.files, folder)
    for name in tqdm(names, "Exporting", unit=" tensors", leave=False, disable=None):
        pieces = _new_values(checkpoint, base, name)
        if name not in base.keys:  # stored as other tensors, which only the whole can be turned into
            pieces = iter([(0, torch.cat([values for _, values in pieces]).view(base.lm.get_parameter(name).shape))])
        for start, values in pieces:
            for key, tensor in base.published(name, values).items():
                shards.write(key, start, narrow(checkpoint, base, name, key, start, tensor))
    shards.copy_the_rest()


def _changed_by(name: str) -> str:
    """The parameter that a trainable weight changes."""
    module, _, leaf = name.rpartition(".")
    return f"{module}.weight" if leaf in ("lora_A", "lora_B", "token_rows") else name


def _new_values(checkpoint: Checkpoint, base: BaseWeights, name: str) -> Iterator[tuple[int, Tensor]]:
    """A parameter after training, in flat fp32 pieces, each with its start."""
    if name in checkpoint.shapes:
        for start in range(0, math.prod(checkpoint.shapes[name]), STORED_PIECE):
            yield start, checkpoint.read(name, start, start + STORED_PIECE)
        return
    module, adapter = name.removesuffix(".weight"), checkpoint.config.adapter
    if f"{module}.token_rows" in checkpoint.shapes:
        trained = whole(checkpoint, f"{module}.token_rows")
        for first, rows in _rows(base, name):
            for token, row in zip(adapter.token_ids, trained, strict=True):
                if first <= token < first + len(rows):
                    rows[token - first] = row
            yield first * rows.shape[1], rows.flatten()
        return
    left, right = whole(checkpoint, f"{module}.lora_B"), whole(checkpoint, f"{module}.lora_A")
    if isinstance(base.lm.get_submodule(module), Conv1D):
        left, right = right.T, left.T
    left, right = exact_factors(left, right)
    for first, rows in _rows(base, name):
        update = (left[first : first + len(rows)] @ right).float().mul_(adapter.alpha / adapter.rank)
        yield first * rows.shape[1], torch.where(update == 0, rows, rows + update).flatten()  # -0.0 stays as it is


def _rows(base: BaseWeights, name: str) -> Iterator[tuple[int, Tensor]]:
    """A base matrix as fp32 blocks of [rows, width], each with its first row's number."""
    height, width = base.lm.get_parameter(name).shape
    count = math.ceil(PIECE / width)
    for first in range(0, height, count):
        values = base.read(name, first * width, min(first + count, height) * width)
        yield first, values.to(torch.float32, copy=True).view(-1, width)


class Place(NamedTuple):
    """Where a tensor's bytes are, in the base's shard and in the new one alike."""

    shard: Path
    start: int
    stop: int


class Shards:
    """New safetensors files that are laid out as `files` are, and can be filled in any order."""

    def __init__(self, files: TensorFiles, folder: Path) -> None:
        self._files = files
        self._places: dict[str, Place] = {}
        self._written: set[str] = set()
        sources = sorted(set(files.paths.values()))
        if len(sources) == 1:
            self._begin(sources[0], folder / "model.safetensors")
            return
        for number, source in enumerate(sources, 1):
            self._begin(source, folder / f"model-{number:05d}-of-{len(sources):05d}.safetensors")
        size = sum(place.stop - place.start for place in self._places.values())
        names = {key: place.shard.name for key, place in sorted(self._places.items())}
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": names})

    def write(self, key: str, start: int, values: Tensor) -> None:
        """Store `values`, which have the base's type, from element `start` on."""
        self._written.add(key)
        place, values = self._places[key], values.contiguous().flatten()
        with place.shard.open("r+b") as shard:
            shard.seek(place.start + start * values.element_size())
            shard.write(values.view(torch.uint8).numpy().data)

    def copy_the_rest(self) -> None:
        for key, place in self._places.items():
            if key not in self._written:
                with self._files.paths[key].open("rb") as source, place.shard.open("r+b") as shard:
                    shard.seek(place.start)
                    for offset in range(place.start, place.stop, COPY_BYTES):
                        shard.write(os.pread(source.fileno(), min(COPY_BYTES, place.stop - offset), offset))

    def _begin(self, source: Path, shard: Path) -> None:
        with source.open("rb") as file:
            length = file.read(8)
            header = file.read(int.from_bytes(length, "little"))
        data = shard.write_bytes(length + header)
        for key, entry in json.loads(header).items():
            if self._files.paths.get(key) == source:
                self._places[key] = Place(shard, *(data + offset for offset in entry["data_offsets"]))
