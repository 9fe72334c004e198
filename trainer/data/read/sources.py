"""A source (file, folder, glob, hub id or built-in name) -> the local files that hold its rows."""

import glob
import itertools
import json
import logging
import os
import re
from pathlib import Path
from unittest.mock import patch

from trainer.config.data import Source
from trainer.data.read.builtin import BUILTIN
from trainer.data.read.files import FORMATS, file_format, read_rows
from trainer.errors import UserError, suggest
from trainer.resources.hub import Repo, find_repo
from trainer.utils.files import digest, recall, write_file, write_note
from trainer.utils.terminal import printable

log = logging.getLogger(__name__)

KINDS = "JSONL, JSON, CSV, TSV, Parquet or Arrow"
UNREAD_FORMATS = (".txt", ".xls", ".xlsx", ".ods", ".zip", ".tar", ".feather")  # that may hold rows
SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val|valid|validation|dev|eval|evaluation|h[eo]ld_?out)"
    r"(?:set|data|split)?(?![a-z])"
)


def dataset_repo(source: Source, cache_dir: Path, download: bool = True) -> Repo | None:
    """The source's repository, or None if it is local."""
    if file_format(Path(source.path)) in FORMATS:
        return None
    return find_repo("dataset", source.path, source.revision, cache_dir, download)


def locate(source: Source, cache_dir: Path, evaluation: bool = False, download: bool = True) -> list[Path]:
    """The source's files, in order. Those of a hub data set are downloaded if they are missing."""
    if source.path.startswith("builtin:") and not (evaluation and source.split):
        return [_builtin(source.path.removeprefix("builtin:"), cache_dir)]
    if repo := dataset_repo(source, cache_dir, download):
        return _hub_files(repo, source, evaluation)
    path = Path(source.path).expanduser()
    if path.is_dir():
        files = _folder_files(path, source, evaluation)
    elif source.split or source.subset:
        raise UserError(f"{source.path} is not a folder or a hub id, so it has no split or subset to choose.")
    elif path.is_file():
        files = [_readable(path)]
    else:
        files = _data_files(glob.glob(str(path), recursive=True))
    if not files:
        raise UserError(f"Found no {KINDS} file at {source.path} (from {Path.cwd()}). Check the path.")
    return files


def _readable(path: Path) -> Path:
    if file_format(path) not in FORMATS:
        raise UserError(f"Cannot tell how to read {path}. Give a {KINDS} file, named with its usual suffix.")
    return path


def _data_files(names: list[str]) -> list[Path]:
    if unread := [name for name in sorted(names) if file_format(Path(name)) in UNREAD_FORMATS]:
        log.warning("Left out %s and %d more like it, as only %s is read.", unread[0], len(unread) - 1, KINDS)
    return [path for path in map(Path, sorted(names)) if file_format(path) in FORMATS and path.is_file()]


def _builtin(name: str, cache_dir: Path) -> Path:
    if name not in BUILTIN:
        raise UserError(f"There is no data set builtin:{name}. {suggest(name, BUILTIN)}")
    text = BUILTIN[name]()
    path = cache_dir / "builtin" / f"{name}-{digest(text)[:8]}.jsonl"
    if not path.exists() or path.read_bytes() != text.encode():
        write_file(path, text)
    return path


def _folder_files(folder: Path, source: Source, evaluation: bool) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        folder = _choose_split({name: folder / name for name in splits}, source, evaluation)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / shard["filename"] for shard in shards]
    files = _data_files(glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))
    card = folder / "README.md"
    has_card = card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)
    held = any(_held_out(str(file.relative_to(folder))) for file in files)
    if not files or not (source.subset or source.split or has_card or held):
        return files
    # Laid out like a hub repository. Reading all of it would train on its test set.
    splits = _splits(str(folder.absolute()), source)
    placed = {Path(name).resolve() for names in splits.values() for name in names}
    remedy = "Name the files to read in data.path and data.eval_path, each with a path, a glob or a list."
    if not has_card and (stray := [file for file in files if file.resolve() not in placed]):
        raise UserError(f"Some files in {folder} are named like held-out data, and {stray[0]} is in no split. {remedy}")
    chosen = _choose_split(splits, source, evaluation)
    if chosen is splits.get("train"):
        _check_unmixed([os.path.relpath(name, folder.absolute()) for name in chosen], source, remedy)
    log.info("Reading one split of %s: %d of its %d files.", folder, len(chosen), len(files))
    return [_readable(Path(name)) for name in chosen]


def _held_out(name: str) -> bool | None:
    """True for `TEST.jsonl`, `myTestSet.jsonl` and `Dev/0.jsonl`, False for `eval/Train.jsonl`, None for `0.jsonl`."""
    words = list(SPLIT_NAME.finditer(re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()))
    return not words[-1][1] if words else None


def _check_unmixed(names: list[str], source: Source, remedy: str) -> None:
    """`datasets` knows only some lower-case names of splits, and takes any other files for training data."""
    kinds = [_held_out(name) for name in names]
    # Such a word may only be a topic, as in `unit_test.jsonl`, if no file beside it is named for training.
    if True in kinds and (False in kinds or (None in kinds and not source.split)):
        raise UserError(
            f"The training split of {source.path} includes {printable(names[kinds.index(True)])}, which is named "
            f"like held-out data. {remedy}" + ("" if False in kinds else " To read them all, set data.split=train.")
        )


def _hub_files(repo: Repo, source: Source, evaluation: bool) -> list[Path]:
    commit = repo.commit()
    key = digest(repo.id, commit, source.subset, source.split, source.limit, evaluation)
    remedy = f"Download it with `hf download {repo.id} --repo-type dataset`, and name the files to read in data.path."
    note = repo.cache_dir / "splits" / f"{key}.json"
    if (names := recall(note)) is None:
        with repo.online(f"its split '{source.split}'" if source.split else "its files"):
            splits = _splits(repo.id, source, commit)
        urls = _choose_split(splits, source, evaluation)
        names = [str(_readable(Path(url.partition(f"@{commit}/")[2]))) for url in urls]
        if urls is splits.get("train"):
            _check_unmixed(names, source, remedy)
        elif not (evaluation or source.split) and all(map(_held_out, names)):
            # As for `Train.jsonl` beside `test.jsonl`, where `datasets` finds only the second.
            raise UserError(
                f"The only split of {repo.id} that `datasets` finds is held-out data ({printable(names[0])}). "
                f"{remedy} To train on it, set data.split={next(iter(splits))}."
            )
        if source.limit:
            names = _enough_files(repo, names, source.limit)
        write_note(note, names)
    elif source.split in (None, "train") and not evaluation:  # the note may be older than the check
        _check_unmixed(names, source, remedy)
    return _fetch(repo, names)


def _fetch(repo: Repo, names: list[str]) -> list[Path]:
    folder = repo.fetch([glob.escape(name) for name in names], f"its files ({names[0]}, ...)")
    return [folder / name for name in names]


def _enough_files(repo: Repo, names: list[str], limit: int) -> list[str]:
    """The first files of a split, as many as hold `limit` rows."""
    for count, name in enumerate(names, 1):
        rows = read_rows(_fetch(repo, [name])[0], is_header=lambda cells: False)
        limit -= sum(1 for _ in itertools.islice(rows, limit))
        if limit == 0:
            return names[:count]
    return names


def _splits(path: str, source: Source, commit: str | None = None) -> dict[str, list[str]]:
    """Each split's files. Only `datasets` knows how cards and file names define splits."""
    import datasets

    try:
        with patch.object(datasets.config, "USE_PARQUET_EXPORT", False):  # a second service, asked only for statistics
            builder = datasets.load_dataset_builder(path, source.subset, revision=commit)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        raise UserError(
            f"Cannot list the splits of {source.path}: {reason} "
            "Choose a subset with data.subset, or name the files with a glob."
        ) from None
    return {str(name): list(files) for name, files in builder.config.data_files.items()}


def _choose_split[T](splits: dict[str, T], source: Source, evaluation: bool) -> T:
    usual = ["validation", "test"] if evaluation else ["train"]
    only = list(splits) if len(splits) == 1 else []
    for name in [source.split] if source.split else usual + only:
        if name in splits:
            return splits[name]
    raise UserError(
        f"{source.path} has no split '{source.split or usual[0]}'. "
        f"Set data.{'eval_split' if evaluation else 'split'} to one of: {', '.join(splits)}."
    )
