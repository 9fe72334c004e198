"""Finds models, data sets and prebuilt kernels on disk. The hub is asked only for what is missing.

The first use of a hub id pins it to a commit, in the cache, so that every rank and every later job reads
the same files, with or without a network.
"""

import functools
import importlib.metadata
import json
import logging
import os
import platform
import re
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.errors import UserError
from trainer.utils.files import digest, recall, write_note

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5
# Everything that decides how text becomes tokens.
TOKENIZER_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "processor_config.json",  # may hold the template
    "additional_chat_templates/*",
]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # in config.json: another name for the weights' file or index
SMALL_FILES = [*TOKENIZER_FILES, "*processor_config.json", INDEX]
TERMS = ["LICENSE*", "NOTICE*"]  # exports pass them on
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = [ADAPTER_CONFIG, "adapter_model.safetensors", "export.json", "reference/*", *TOKENIZER_FILES]
FLASH_3 = "kernels-community/flash-attn3", "v1"  # the branch fixes its Python interface


def is_hub_id(path: str) -> bool:
    """Whether a path that does not exist could name a repository."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path, re.ASCII) is not None


@dataclass(frozen=True)
class Repo:
    """A model, data set or kernel on the hub. With `download` off, only the disk is read."""

    kind: str  # "model", "dataset" or "kernel"
    id: str
    revision: str | None
    cache_dir: Path
    download: bool = True

    @property
    def pin(self) -> Path:
        return self.cache_dir / "pins" / f"{digest(self.kind, self.id, self.revision)}.json"

    @property
    def _where(self) -> dict[str, Any]:
        """The library read HF_HOME when it was imported, which may have been before `configure` set it."""
        home = self.cache_dir / "huggingface"
        ours = os.environ.get("HF_HOME") == str(home) and not {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"} & {*os.environ}
        return {"repo_id": self.id, "repo_type": self.kind, "cache_dir": home / "hub" if ours else None}

    @property
    def known(self) -> bool:
        """Whether it was pinned or downloaded before."""
        return self.pin.exists() or self._cached(self.revision, []) is not None

    def commit(self, update: bool = False) -> str:
        """The pinned commit. With `update`, the pin first moves to the revision's newest one."""
        if not update and (pinned := recall(self.pin)):
            return str(pinned["commit"])
        import huggingface_hub as hf

        try:
            with self.online("it"):
                commit = str(hf.repo_info(self.id, repo_type=self.kind, revision=self.revision).sha)
        except UserError:
            if update or (cached := self._cached(self.revision, [])) is None:
                raise
            commit = cached.name
            log.info("The hub did not name a commit for %s, so its cached one is used: %s.", self.id, commit)
        write_note(self.pin, {"id": self.id, "revision": self.revision, "commit": commit})
        return commit

    def fetch(self, patterns: list[str], what: str) -> Path:
        """The pinned snapshot's folder, with every file that matches."""
        import huggingface_hub as hf

        commit = self.commit()
        folder = self._cached(commit, patterns)
        # With no cached list of the commit's files, another program may have fetched just a few.
        if folder and (self._listed(commit) or (not self._may_ask() and _holds(folder, patterns))):
            return folder
        with self.online(what):
            return Path(hf.snapshot_download(**self._where, revision=commit, allow_patterns=patterns))

    @contextmanager
    def online(self, what: str) -> Iterator[None]:
        """Guards a request for `what`: fails fast with no network, and explains the hub's refusals."""
        import httpx2
        from huggingface_hub import errors

        name = f"{self.kind} '{self.id}'" + (f" at revision '{self.revision}'" if self.revision else "")
        # The user names a model or a data set, and may have meant a path.
        is_remote, run = "is no local path", "Check the name, or run"
        if self.kind == "kernel":
            is_remote, run = "comes from the hub", "Run"
        if not self._may_ask():
            raise UserError(
                f"The {name} {is_remote}, and the cache lacks {what}"
                f"{'; the hub cannot be reached' if self.download else ''}. {run} "
                "`trainer prepare` with the same settings on a machine that has a network and this disk."
            )
        try:
            yield
        except errors.GatedRepoError:
            raise UserError(f"The {name} is gated. Accept its terms, then run `hf auth login`.") from None
        except errors.RepositoryNotFoundError, errors.RevisionNotFoundError:
            raise UserError(
                f"The {name} is neither a local path nor on the hub. "
                "Check the name; for a private one, run `hf auth login`."
            ) from None
        except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
            reason = " ".join(str(error).split())
            raise UserError(f"The {name} {is_remote}, and its download failed: {reason}") from None

    def _may_ask(self) -> bool:
        return self.download and _reachable()

    def _listed(self, commit: str) -> bool:
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            return bool(get_cached_repo_tree(**self._where, revision=commit))
        return False

    def _cached(self, revision: str | None, patterns: list[str]) -> Path | None:
        import huggingface_hub as hf

        with suppress(OSError, ValueError):
            path = hf.snapshot_download(
                **self._where, revision=revision, allow_patterns=patterns, local_files_only=True
            )
            return Path(path)
        return None


def _holds(folder: Path, patterns: list[str]) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


@functools.cache
def _reachable() -> bool:
    """Whether the hub answers. Asked in a thread, as no time-out covers a name server that stays silent."""
    import httpx2
    import huggingface_hub as hf

    session, answered = hf.get_session(), threading.Event()

    def ask() -> None:
        with suppress(OSError, httpx2.HTTPError):
            session.head(hf.constants.ENDPOINT, timeout=PATIENCE_SECONDS, follow_redirects=False)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


def find_repo(kind: str, path: str, revision: str | None, cache_dir: Path, download: bool = True) -> Repo | None:
    """The repository that `path` names, or None if it is local. A mistyped local path is not sent to the hub."""
    if not is_hub_id(path) or Path(path).exists():
        return None
    repo = Repo(kind, path, revision, cache_dir, download)
    if "/" in path and Path(path).parent.is_dir() and not (revision or repo.known):
        raise UserError(
            f"{path} does not exist, though the folder {Path(path).parent.absolute()} does. Check the path. "
            "If it is a hub id, run `trainer prepare` on it from another folder first."
        )
    return repo


def start_repo(config: Config, download: bool = True) -> Repo | None:
    """The repository in `train.init_from`, if it names one."""
    name = config.train.init_from or ""
    return find_repo("model", name, None, config.cache_dir, download) if "/" in name else None


def start_folder(config: Config, download: bool = True) -> Path:
    """The folder that `train.init_from` names: a run, a checkpoint or an adapter."""
    if repo := start_repo(config, download):
        return repo.fetch(ADAPTER_FILES, "its adapter")
    folder = Path(str(config.train.init_from)).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"train.init_from={config.train.init_from} is not a folder. "
            "Give a run's folder, a checkpoint, or an adapter's folder or hub id."
        )
    return folder


def model_repo(config: Config, download: bool = True) -> Repo | None:
    """The model's repository, or None if `model.path` is a folder."""
    path = config.model_path
    if Path(path).expanduser().is_dir():
        return None
    if repo := find_repo("model", path, config.model.revision, config.cache_dir, download):
        return repo
    raise UserError(f"model.path={path} is not a folder. Give the folder with config.json, or a hub id.")


def model_folder(config: Config, weights: bool = True, download: bool = True) -> Path:
    """The folder with the model's config and tokenizer and, if `weights`, all of its safetensors files."""
    repo = model_repo(config, download)
    if repo is None:
        folder = Path(config.model_path).expanduser().absolute()
    else:
        folder = repo.fetch([*SMALL_FILES, ADAPTER_CONFIG], "its config and tokenizer")
    _check_kind(folder, config.model_path)
    if not weights:
        return folder
    for _ in range(2):  # an index, then the files that it lists
        if repo is not None and (missing := _missing_weights(folder)):
            repo.fetch(missing + TERMS, f"its weights ({_some(missing)})")
    if missing := _missing_weights(folder):
        raise UserError(f"model.path={config.model_path} lacks {_some(missing)}. {_mend(config, folder, missing)}")
    return folder


def _check_kind(folder: Path, path: str) -> None:
    """Refuses what Transformers would load as another model than config.json and the weights describe."""
    if (folder / ADAPTER_CONFIG).exists():
        advice = "It is an adapter: name it in train.init_from, and its base model in model.path."
        if (folder / "config.json").is_file() and not _missing_weights(folder):
            advice = (
                "Transformers would load that adapter on top of the weights beside it. Move the adapter_* files to a "
                "folder of their own, and name that in train.init_from if you want to go on from the adapter."
            )
        raise UserError(f"model.path={path} holds an {ADAPTER_CONFIG}. {advice}")
    if not (folder / "config.json").is_file():
        raise UserError(f"model.path={path} has no config.json. Give a Transformers model.")
    if "configuration_files" in _config_values(folder):
        raise UserError(
            f"{folder / 'config.json'} points to other configs, by Transformers' version, in `configuration_files`. "
            "Put the one that you want in its place, without that key."
        )


def _mend(config: Config, folder: Path, missing: list[str]) -> str:
    pickled = min(folder.glob("pytorch_model*.bin"), default=None)
    if missing != [SINGLE] or not (pickled or model_repo(config, download=False)):
        return "Give a complete checkpoint in the safetensors format."
    source = json.dumps(str(folder) if pickled else config.model_path, ensure_ascii=False)
    code = (
        "from transformers import AutoModelForCausalLM as M, AutoTokenizer as T; "
        f'[each.from_pretrained({source}).save_pretrained("converted") for each in (M, T)]'
    )
    return (
        f"{f'Its weights are in {pickled.name}, a' if pickled else 'It may have only a pytorch_model.bin, a'} format "
        f"that cannot be read in parts. Convert it, then give model.path=converted:\n  python -c {shlex.quote(code)}"
    )


def has_flash_extra() -> bool:
    return any(importlib.metadata.distributions(name="flash-attn-4"))


def kernel_repo(config: Config, download: bool = True) -> Repo | None:
    """FlashAttention-3's repository, if the job may use it.

    It holds code, so the user must have opted in: by naming the kernel, or by installing the `flash` extra.
    """
    asked = config.kernels.attention
    if asked == "flash-attn-3" or (asked == "auto" and config.precision != "fp32" and has_flash_extra()):
        return Repo("kernel", *FLASH_3, config.cache_dir, download)
    return None


def kernel_folder(repo: Repo) -> Path:
    """The folder of the pinned kernel's build for the installed PyTorch. None of its code is run."""
    import kernels
    import torch

    commit, what = repo.commit(), f"its build for torch {torch.__version__}"
    note = repo.pin.with_stem(digest(commit, torch.__version__, torch.version.cuda, platform.machine()))
    if not (build := recall(note)):
        with repo.online(what):
            variants = kernels.get_kernel_variants(repo.id, revision=commit)
        usable = [found.variant.variant_str for found in variants if isinstance(found, kernels.VariantAccepted)]
        if not usable:
            raise UserError(
                f"The kernel '{repo.id}' has no build for torch {torch.__version__} on this machine. "
                "Run `trainer prepare --update` with the CUDA build of PyTorch that the job will use."
            )
        write_note(note, build := f"build/{usable[0]}")
    return repo.fetch([f"{build}/*"], what) / build


def weight_files(folder: Path) -> list[str]:
    """The names of a model's safetensors files, chosen as Transformers does."""
    if not (name := _entry_file(folder)).endswith(".index.json") or not (folder / name).is_file():
        return [name]
    try:
        return sorted({os.fspath(each) for each in json.loads((folder / name).read_bytes())["weight_map"].values()})
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        raise UserError(f"{folder / name} is damaged. Copy or download the model again.") from None


def _entry_file(folder: Path) -> str:
    """The file that the config names, else the single file, else the index."""
    if (name := _config_values(folder).get(WEIGHTS_KEY)) is None:
        return INDEX if (folder / INDEX).is_file() and not (folder / SINGLE).is_file() else SINGLE
    path = Path(name := str(name))
    if path.is_absolute() or ".." in path.parts or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise UserError(
            f"`{WEIGHTS_KEY}` in {folder / 'config.json'} is {name!r}. "
            "It must name a safetensors file or index inside that folder."
        )
    return name


def _config_values(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} as a JSON object: {error}. Correct it, or copy it again.") from None


def _missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).is_file()]


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
