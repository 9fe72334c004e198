"""A checkpoint on disk: how it is sealed, found and read. Nothing here needs a process group."""

import json
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from trainer.checkpoint.base_model import BaseModel
from trainer.checkpoint.migrations import migrated
from trainer.checkpoint.tensors import METADATA, Receipt, Tensors, write_metadata
from trainer.config.compose import validate
from trainer.data import Serving
from trainer.errors import UserError
from trainer.resources.run_paths import checkpoint_paths
from trainer.utils.files import digest, publish, sync

log = logging.getLogger(__name__)

FORMAT = 2  # format 1 lacks the manifest's own checksum, and the digests of the base model's parts
MANIFEST, CONTENTS = "manifest.json", "state.json"
WEIGHTS = "weights"  # the other kinds of tensor are the optimizer's


class Damaged(UserError):
    """A checkpoint's files are not as they were written."""

    @property
    def reason(self) -> str:
        """Without the advice, for a caller that falls back by itself."""
        return str(self.args[0])

    def __str__(self) -> str:
        return f"{self.reason} Restore it from a backup, or name an earlier checkpoint-<step> of the run."


class Checkpoint:
    """Opening checks the small files and the sizes of the large ones. Tensors are checked as they are read."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        with self._finding_damage():
            self._check_files()
            self.contents: dict[str, Any] = migrated(json.loads((self.path / CONTENTS).read_bytes()))
        self.step: int = self.contents["step"]
        try:
            self.config = validate(self.contents["config"])
        except UserError as error:
            raise UserError(f"{self.path} needs the version of Espalier that wrote it: {error}") from None
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(s) for name, s in self.contents["shapes"].items()}
        self.base = BaseModel(**self.contents["base"])
        self.serving = Serving(**self.contents["serving"]) if self.contents["serving"] else None
        self.state: dict[str, Any] = self.contents.get("tracker", {})

    @property
    def identity(self) -> str:
        return digest(self.contents["checksums"])

    def base_folder(self, moved_to: Path | None = None) -> Path:
        """The folder of the very model that was trained on."""
        return self.base.find(self.config, moved_to)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Elements start..stop of a flattened trainable weight, in fp32."""
        length = min(stop, math.prod(self.shapes[name])) - start
        with self._finding_damage():  # NumPy's failure to allocate is a MemoryError
            values = torch.from_numpy(np.empty(length, np.float32))
        self.fill(values, name, start)
        return values

    def fill(self, values: Tensor, name: str, start: int, kind: str = WEIGHTS) -> None:
        """Overwrite `values`, [length], with the stored elements from `start` on."""
        with self._finding_damage():
            for offset, part in self._tensors.parts(f"{kind}/{name}", start, start + len(values)):
                values[offset : offset + len(part)].copy_(part)

    def check_weights(self) -> None:
        with self._finding_damage():
            for name, shape in self.shapes.items():
                for _ in self._tensors.parts(f"{WEIGHTS}/{name}", 0, math.prod(shape)):
                    pass

    @cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.path, self.contents["checksums"])

    def _check_files(self) -> None:
        manifest = json.loads((self.path / MANIFEST).read_bytes())
        checksum = manifest.pop("checksum", None) if isinstance(manifest, dict) else "none"
        if (checksum or manifest["format"] == FORMAT) and checksum != digest(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        if manifest["format"] not in (1, FORMAT):
            raise UserError(
                f"{self.path} has checkpoint format {manifest['format']}, and this version of Espalier reads "
                f"formats 1 to {FORMAT}. Use the version that wrote it."
            )
        for name, size in manifest["sizes"].items():
            if (found := (self.path / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found:,} bytes instead of {size:,}")
        for name in (CONTENTS, METADATA):
            if _checksum(self.path / name) != manifest["checksums"][name]:
                raise ValueError(f"{name} does not match its checksum")

    @contextmanager
    def _finding_damage(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError, KeyError) as error:
            raise Damaged(f"The checkpoint {self.path} is damaged: {error}.") from None
        except OSError as error:  # the files may be sound, so this is no reason to fall back
            raise UserError(f"Cannot read the checkpoint {self.path}: {error}.") from None
        except MemoryError:
            raise UserError(
                f"The host ran out of memory while the checkpoint {self.path} was read. "
                "Give the job more memory, and run the same command again."
            ) from None


def open_checkpoint(run_or_checkpoint: Path | str) -> Checkpoint:
    """That checkpoint, or the run's newest. If it is damaged, an earlier one does not take its place."""
    return Checkpoint(_candidates(Path(run_or_checkpoint).expanduser())[0])


def find_checkpoint(run_or_checkpoint: Path | str) -> Checkpoint:
    """That checkpoint, or the run's newest one whose weights are sound."""
    path = Path(run_or_checkpoint).expanduser()
    for candidate in _candidates(path):
        try:
            checkpoint = Checkpoint(candidate)
            checkpoint.check_weights()
            return checkpoint
        except Damaged as damage:
            if candidate == path:
                raise
            log.warning("%s It is passed over.", damage.reason)
    raise UserError(f"Every checkpoint in {path} is damaged. Restore one from a backup.")


def _candidates(path: Path) -> list[Path]:
    """Newest first."""
    if (path / MANIFEST).exists() or (path / CONTENTS).exists():
        return [path]
    if paths := list(checkpoint_paths(path).values()):
        return paths
    raise UserError(f"There is no checkpoint in {path}. Give a run's folder, or a checkpoint-<step> inside it.")


def modules_with(weights: Iterable[str], leaf: str) -> list[str]:
    """The modules that have a weight called `leaf`."""
    return [name.removesuffix(f".{leaf}") for name in weights if name.endswith(f".{leaf}")]


def seal(draft: Path, path: Path, receipts: list[Receipt], contents: dict[str, Any]) -> None:
    """Complete a draft that all ranks have written to. It gets its name only once all of it is on the disk."""
    files = sorted({result.storage_data.relative_path for receipt in receipts for result in receipt.results})
    if missing := [name for name in files if not (draft / name).exists()]:
        raise UserError(f"Rank 0 cannot see {missing[0]} in {draft}. Put run.dir on a disk that all nodes share.")
    _write_json(draft / CONTENTS, contents | {"checksums": write_metadata(draft, receipts)})
    sizes = {name: (draft / name).stat().st_size for name in files}
    checksums = {name: _checksum(draft / name) for name in (CONTENTS, METADATA)}
    manifest = {"format": FORMAT, "sizes": sizes, "checksums": checksums}
    _write_json(draft / MANIFEST, manifest | {"checksum": digest(manifest)})
    publish(draft, path)


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value))
    sync(path)
