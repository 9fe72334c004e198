"""A source (file, folder, glob, hub id or built-in name) -> the local files that hold its rows."""

import glob
import itertools
import json
import logging
import re
from pathlib import Path
from typing import TypeVar

from trainer.cache import digest, read_note, write_file, write_note
from trainer.config.data import Source
from trainer.data.builtin import BUILTIN
from trainer.data.files import FORMATS, file_format, read_rows
from trainer.errors import UserError, suggest
from trainer.hub import Repo, find_repo

log = logging.getLogger(__name__)
T = TypeVar("T")

KINDS = "JSONL, JSON, CSV, TSV, Parquet or Arrow"
HELD_OUT = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval|evaluation)(?![a-z])")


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
    return [path for path in map(Path, sorted(names)) if file_format(path) in FORMATS and path.is_file()]


def _builtin(name: str, cache_dir: Path) -> Path:
    if name not in BUILTIN:
        raise UserError(f"There is no data set builtin:{name}. {suggest(name, BUILTIN)}")
    text = BUILTIN[name]()
    path = cache_dir / "builtin" / f"{name}-{digest(text)[:8]}.jsonl"
    if not path.exists():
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
    held = {file.resolve() for file in files if _named_held_out(str(file.relative_to(folder)))}
    if not files or not (source.subset or source.split or has_card or held):
        return files
    # Laid out like a hub repository. Reading all of it would train on its test set.
    splits = _splits(str(folder.absolute()), source)
    placed = {Path(name).resolve() for names in splits.values() for name in names}
    if len(files) > 1:  # `datasets` knows only lower-case names, and takes any others for training data
        placed -= held & {Path(name).resolve() for name in splits.get("train", [])}
    if not has_card and (stray := [file for file in files if file.resolve() not in placed]):
        raise UserError(
            f"Some files in {folder} are named like held-out data, and {stray[0]} is in no split. "
            f"Name the files to read with a glob, such as '{folder}/*.jsonl', or with a list."
        )
    chosen = _choose_split(splits, source, evaluation)
    log.info("Reading one split of %s: %d of its %d files.", folder, len(chosen), len(files))
    return [_readable(Path(name)) for name in chosen]


def _named_held_out(name: str) -> bool:
    """As `test.jsonl`, `TEST.jsonl` and `myTestSet.jsonl` are."""
    return HELD_OUT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) is not None


def _hub_files(repo: Repo, source: Source, evaluation: bool) -> list[Path]:
    commit = repo.commit()
    key = digest(repo.id, commit, source.subset, source.split, source.limit, evaluation)
    note = repo.cache_dir / "splits" / f"{key}.json"
    if (names := read_note(note)) is None:
        with repo.online(f"its split '{source.split}'" if source.split else "its files"):
            splits = _splits(repo.id, source, commit)
        urls = _choose_split(splits, source, evaluation)
        names = [str(_readable(Path(url.partition(f"@{commit}/")[2]))) for url in urls]
        held = [name for name in names if _named_held_out(name)]
        if list(splits) == ["train"] and not source.split and 0 < len(held) < len(names):
            raise UserError(
                f"The one split of {repo.id} includes {held[0]}, which is named like held-out data. Download the "
                "files with `hf download` and name those to read, or set data.split=train to read them all."
            )
        if source.limit:
            names = _enough_files(repo, names, source.limit)
        write_note(note, names)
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

    datasets.config.USE_PARQUET_EXPORT = False  # a second service, asked only for statistics
    try:
        builder = datasets.load_dataset_builder(path, source.subset, revision=commit)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        raise UserError(
            f"Cannot list the splits of {source.path}: {reason} "
            "Choose a subset with data.subset, or name the files with a glob."
        ) from None
    return {str(name): list(files) for name, files in builder.config.data_files.items()}


def _choose_split(splits: dict[str, T], source: Source, evaluation: bool) -> T:
    usual = ["validation", "test"] if evaluation else ["train"]
    only = list(splits) if len(splits) == 1 else []
    for name in [source.split] if source.split else usual + only:
        if name in splits:
            return splits[name]
    raise UserError(
        f"{source.path} has no split '{source.split or usual[0]}'. "
        f"Set data.{'eval_split' if evaluation else 'split'} to one of: {', '.join(splits)}."
    )
