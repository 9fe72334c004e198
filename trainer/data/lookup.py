"""The token cache: finds a source's store by its content and settings, or has it built, once a disk."""

import functools
import logging
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from trainer.config import Config
from trainer.config.data import Source
from trainer.data.read.files import file_format
from trainer.data.read.sources import locate
from trainer.data.store import Store, is_sound
from trainer.errors import UserError
from trainer.resources.hub import TOKENIZER_FILES, kernel_repo, model_folder
from trainer.utils.digests import Stamp, content_digest
from trainer.utils.files import digest, drafting, remove, writing

if TYPE_CHECKING:
    from trainer.data.build import Builder

log = logging.getLogger(__name__)


class TokenCache:
    """Opens stores for one config. The tokenizer is loaded only if one has to be built."""

    def __init__(self, config: Config) -> None:
        self.config, data = config, config.data
        self.model = model_folder(config, weights=False)
        self.pairs = config.objective.build().pairs
        self.options = render_options(config)
        model_files = {path for name in TOKENIZER_FILES for path in self.model.glob(name) if path.is_file()}
        self._model_files = {path: self._state(path) for path in sorted(model_files)}
        self.settings = digest(
            [(path.name, content) for path, (_, content) in self._model_files.items()],
            # An update of the code, here or in the libraries, may change the tokens.
            [content_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))],
            [version("transformers"), version("tokenizers")],
            [self.options, self.pairs, data.max_length, data.add_tokens, config.model.overrides],
        )

    def open(self, source: Source, evaluation: bool) -> Store:
        files = locate(source, self.config.cache_dir, evaluation)
        states = {file: self._state(file) for file in files}
        contents = [(file_format(file), states[file][1]) for file in files]
        key = digest(self.settings, contents, source.limit, source.columns.model_dump())
        # Only the renderer knows whether the template prints the date, so both names are tried.
        undated = self.config.cache_dir / "tokens" / key
        dated = undated.with_name(f"{key}-{self.config.data.date}")
        if not (folder := self._sound(undated, dated)):
            log.info("Tokenizing %s.", source.path)
            with writing(undated.parent), FileLock(undated.with_suffix(".lock")):
                if not (folder := self._sound(undated, dated)):
                    folder = dated if self._builder.renderer.uses_date else undated
                    self._build(source, files, folder, self._model_files | states)
        names = [source.path] if source.path.startswith("builtin:") else [str(file) for file in files]
        return Store(folder, names)

    @functools.cached_property
    def _builder(self) -> Builder:
        from trainer.data.build import Builder

        data, overrides = self.config.data, self.config.model.overrides
        options = self.options | {"date": data.date}
        return Builder(self.model, options, self.pairs, data.max_length, data.add_tokens, overrides)

    def _sound(self, *folders: Path) -> Path | None:
        return next((folder for folder in folders if is_sound(folder, self.config.cache_dir)), None)

    def _build(self, source: Source, files: list[Path], folder: Path, inputs: dict[Path, tuple[str, str]]) -> None:
        """`inputs` are the files that `folder` is named after, each with its `_state` at that time."""
        if folder.exists():
            log.warning("The cached tokens in %s are damaged, so they are made again.", folder)
            remove(folder)
        with drafting(folder) as draft:  # no other job is writing it, since we hold the lock
            self._builder.build(source, files, draft)
            if edited := next((path for path, state in inputs.items() if self._state(path) != state), None):
                raise UserError(
                    f"{edited} changed while {source.path} was being tokenized. "
                    "Run the same command again once nothing writes to it."
                )

    def _state(self, path: Path) -> tuple[str, str]:
        """A file's stamp, which shows even an edit that was undone, and the digest of its content."""
        return Stamp(path).name, content_digest(path, self.config.cache_dir)


def render_options(config: Config) -> dict[str, Any]:
    """RenderOptions, but for the date."""
    data = config.data
    return {
        "renderer": data.renderer,
        "chat_template": _read_template(data.chat_template) if data.chat_template else None,
        "thinking": data.thinking,
        "train_on": "last" if config.objective.build().pairs else data.train_on,
        "template_args": data.template_args,
        "legacy_reading": data.legacy_reading,
    }


def _read_template(name: str) -> str:
    try:
        return Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template should name a Jinja file in UTF-8: {error}.") from None


def check_local(config: Config) -> None:
    """Raise a UserError unless a job could start with no network."""
    model_folder(config, download=False)
    if config.kernels.attention == "flash-attn-3" and (kernel := kernel_repo(config, download=False)):
        kernel.commit()  # not its build: the job may run in a container, on another PyTorch
    render_options(config)
    for evaluation, sources in enumerate([config.data.train_sources, config.data.eval_sources]):
        for source in sources:
            locate(source, config.cache_dir, evaluation=bool(evaluation), download=False)
