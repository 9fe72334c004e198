"""Which base model a checkpoint belongs to, and where to find it again."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from trainer.cache import digest
from trainer.config import Config
from trainer.errors import UserError
from trainer.hub import model_folder, model_repo, weight_files

WINDOWS, WINDOW_BYTES = 4, 16384  # how much of each tensor is read
PROVENANCE = ("_name_or_path", "transformers_version")


def identity(folder: Path) -> str:
    """A digest of the config, and of each tensor's name, type, shape and a sample of its values.

    It does not depend on the path, the files' dates or how the tensors are dealt into files.
    """
    try:
        config = json.loads((folder / "config.json").read_bytes())
        tensors = sorted(sample for name in weight_files(folder) for sample in sample_tensors(folder / name))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read the model in {folder}: {error}. Download or copy it again.") from None
    return digest(json.dumps({k: v for k, v in config.items() if k not in PROVENANCE}, sort_keys=True), tensors)


def sample_tensors(path: Path) -> list[tuple[str, str, list[int], str]]:
    samples = []
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            low, high = (8 + length + offset for offset in entry["data_offsets"])
            width, sample = min(WINDOW_BYTES, high - low), xxhash.xxh3_64()
            for start in sorted({low + (high - low - width) * i // (WINDOWS - 1) for i in range(WINDOWS)}):
                sample.update(os.pread(file.fileno(), width, start))
            samples.append((key, entry["dtype"], entry["shape"], sample.hexdigest()))
    return samples


@dataclass(frozen=True)
class BaseModel:
    identity: str
    folder: str  # absolute
    repo: str | None  # its hub id, if it came from there
    commit: str | None

    @classmethod
    def of(cls, config: Config) -> Self:
        """Downloads the weights if they are missing."""
        folder, repo = model_folder(config), model_repo(config)
        return cls(identity(folder), str(folder), repo.id if repo else None, repo.commit() if repo else None)

    def find(self, config: Config, moved_to: Path | None = None) -> Path:
        """`config` is the one that was trained with."""
        folder = moved_to or Path(self.folder)
        if not moved_to and self.repo:
            if not any(folder.glob("*.safetensors")):
                pinned = config.model_copy(deep=True)
                pinned.model.revision = self.commit
                folder = model_folder(pinned)
        elif not moved_to and not folder.is_dir():
            folder = Path(config.model_path).expanduser().absolute()  # a relative path moves with its project
        if not folder.is_dir():
            raise UserError(
                f"The base model is no longer in {moved_to or self.folder}. "
                "Put it, or a link, there, or give `trainer export` its new place with --base."
            )
        if identity(folder) != self.identity:
            raise UserError(
                f"The model in {folder} is not the one that was trained on: its config or weights have changed. "
                "Put the original back."
            )
        return folder
