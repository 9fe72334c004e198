"""Which base model a checkpoint belongs to, and where to find it again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trainer.checkpoint.model_digests import CONFIGS, Ranks, model_digests, sampled_identity
from trainer.checkpoint.records import damaged_export, export_check
from trainer.config import Config
from trainer.errors import UserError
from trainer.resources.hub import model_folder, model_repo
from trainer.utils.files import digest

CHANGES_SHOWN = 3


@dataclass(frozen=True)
class BaseModel:
    identity: str  # names what is derived from the model; `changes_in` is what compares two
    folder: str  # absolute
    repo: str | None  # its hub id, if it came from there
    commit: str | None
    parts: dict[str, str] | None = None  # from `model_digests`; checkpoint format 1 has none

    @classmethod
    def of(cls, config: Config, ranks: Ranks | None = None) -> Self:
        """Downloads the weights if they are missing. Collective if given the `ranks`, which divide the reading."""
        folder, repo = model_folder(config), model_repo(config)
        parts = model_digests(folder, config.cache_dir, ranks)
        written = export_check(folder, "model") or {}
        if odd := [part for part in written if part not in CONFIGS and written[part] != parts.get(part)]:
            raise damaged_export(folder, f"{odd[0]} does not match its checksum")
        return cls(digest(parts), str(folder), repo.id if repo else None, repo.commit() if repo else None, parts)

    def changes_in(self, other: BaseModel) -> str | None:
        """How `other`, a model that is on the disk now, differs from this recorded one. None if it does not."""
        assert other.parts is not None
        return self._changes(Path(other.folder), other.parts)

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
        cache_dir = config.cache_dir if config.cache_dir.is_dir() else Config().cache_dir  # on another machine
        if changes := self._changes(folder, model_digests(folder, cache_dir) if self.parts else {}):
            raise UserError(f"The model is not the one that was trained on: {changes}. Put the original back.")
        return folder

    def _changes(self, folder: Path, now: dict[str, str]) -> str | None:
        before = self.parts
        if before is None:
            same = sampled_identity(folder) == self.identity
            return None if same else f"the config or the weights in {folder} changed"
        changes = [
            f"{part} {'is missing' if part not in now else 'changed' if part in before else 'is new'}"
            for part in before | now
            if before.get(part) != now.get(part)
        ]
        more = f" and {len(changes) - CHANGES_SHOWN} more" if len(changes) > CHANGES_SHOWN else ""
        return f"in {folder}, {', '.join(changes[:CHANGES_SHOWN])}{more}" if changes else None
