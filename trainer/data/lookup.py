"""The token cache: finds a source's store by its content and settings, or has it built, once a disk."""

import functools
import hashlib
import logging
import shutil
import time
import uuid
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from filelock import FileLock

from trainer.cache import digest, read_note, write_note, writing
from trainer.config import Config
from trainer.config.data import Source
from trainer.data.files import file_format
from trainer.data.sources import locate
from trainer.data.store import Store
from trainer.errors import UserError
from trainer.hub import TOKENIZER_FILES, model_folder

if TYPE_CHECKING:
    from trainer.data.build import Builder

log = logging.getLogger(__name__)

LARGE_FILE = 1 << 20  # bytes
SETTLED_SECONDS = 2


class TokenCache:
    """Opens stores for one config. The tokenizer is loaded only if one has to be built."""

    def __init__(self, config: Config) -> None:
        self.config, data = config, config.data
        self.model = model_folder(config, weights=False)
        self.pairs = config.objective.name == "dpo"
        self.options = render_options(config)
        model_files = {path for name in TOKENIZER_FILES for path in self.model.glob(name) if path.is_file()}
        self.settings = digest(
            [(path.name, self._hash(path)) for path in sorted(model_files)],
            # An update of the code, here or in the libraries, may change the tokens.
            [self._hash(path) for path in sorted(Path(__file__).parent.rglob("*.py"))],
            [version("transformers"), version("tokenizers")],
            [self.options, self.pairs, data.max_length, data.add_tokens],
        )

    def open(self, source: Source, evaluation: bool) -> Store:
        files = locate(source, self.config.cache_dir, evaluation)
        contents = [(file_format(file), self._hash(file)) for file in files]
        key = digest(self.settings, contents, source.limit, source.columns.model_dump())
        # Only the renderer knows whether the template prints the date, so both names are tried.
        undated = self.config.cache_dir / "tokens" / key
        dated = undated.with_name(f"{key}-{self.config.data.date}")
        if not (undated.exists() or dated.exists()):
            log.info("Tokenizing %s.", source.path)
            with writing(undated.parent), FileLock(undated.with_suffix(".lock")):
                if not (undated.exists() or dated.exists()):
                    self._build(source, files, dated if self._builder.renderer.uses_date else undated)
        names = [source.path] if source.path.startswith("builtin:") else [str(file) for file in files]
        return Store(undated if undated.exists() else dated, names)

    @functools.cached_property
    def _builder(self) -> "Builder":
        from trainer.data.build import Builder

        data = self.config.data
        return Builder(self.model, self.options | {"date": data.date}, self.pairs, data.max_length, data.add_tokens)

    def _build(self, source: Source, files: list[Path], folder: Path) -> None:
        for stale in folder.parent.glob(f"{folder.name}.draft-*"):  # of killed jobs, since we hold the lock
            shutil.rmtree(stale, ignore_errors=True)
        draft = folder.with_suffix(f".draft-{uuid.uuid4().hex}")
        draft.mkdir()
        try:
            self._builder.build(source, files, draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _hash(self, path: Path) -> str:
        """A hash of a file's content. That of a large file is remembered until the file is touched."""
        try:
            stat = path.stat()
            identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            note = self.config.cache_dir / "hashes" / f"{digest(identity)}.json"
            # Time stamps are coarse: a file that changed just now could change again and keep them.
            remember = stat.st_size >= LARGE_FILE and time.time() - stat.st_ctime > SETTLED_SECONDS
            if remember and (known := read_note(note)):
                return str(known)
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if remember:
            write_note(note, content)
        return content


def render_options(config: Config) -> dict[str, Any]:
    """RenderOptions, but for the date."""
    data = config.data
    return {
        "renderer": data.renderer,
        "chat_template": _read_template(data.chat_template) if data.chat_template else None,
        "thinking": data.thinking,
        "train_on": "last" if config.objective.name == "dpo" else data.train_on,
        "template_args": data.template_args,
    }


def _read_template(name: str) -> str:
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template should name a Jinja file in UTF-8: {error}.") from None
