"""The data of a run, tokenized and checked."""

import datetime
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.config.data import DataConfig, Source
from trainer.data.lookup import TokenCache
from trainer.data.read.columns import plain
from trainer.data.split import Part, Split
from trainer.data.store import Store
from trainer.data.summary import IGNORED, describe, summarize
from trainer.errors import UserError
from trainer.utils.files import digest

BAD_ROWS_SHOWN = 5


@dataclass(frozen=True)
class Serving:
    """How the tuned model is to be prompted and stopped."""

    template: str
    stop_token_ids: list[int]
    stop_strings: list[str]
    thinking: bool | None  # the mode that most turns were trained in; None if the template has no switch


@dataclass(frozen=True)
class Corpus:
    train: Split
    eval: Split
    fingerprint: str  # of the tokens and of the settings that order them
    summary: dict[str, Any]
    serving: Serving

    def describe(self) -> list[str]:
        """Lines for the start of a run."""
        return describe(self.summary)


def load_corpus(config: Config) -> Corpus:
    """Safe to call from many ranks and jobs at once: for each disk, one tokenizes while the others wait."""
    data = config.data
    if data.path is None and data.eval_path is None:
        raise UserError("data.path is not set. Give a file, a folder, a glob or a hub id.")
    data.date = data.date or datetime.date.today().isoformat()
    cache = TokenCache(config)

    def load(sources: list[Source], evaluation: bool) -> Split:
        parts = []
        for source in sources:
            store = cache.open(source, evaluation)
            _check_rows(store, source, data)
            _check_lengths(store, source, data)
            parts.append(Part(source.label, source.weight, store, np.arange(len(store))))
        return Split(parts)

    train, held = load(data.train_sources, False), load(data.eval_sources, True)
    stores = [part.store for part in train.parts + held.parts]
    _check_ignored(stores, data)
    if data.eval_fraction and not data.eval_sources:
        train, held = train.hold_out(data.eval_fraction)
    summary = summarize(train, held, stores, data)
    about, turns = stores[0].about, summary["turns"]
    thinking = about["default_thinking"]
    if thinking is not None and turns["thinking_on"] != turns["thinking_off"]:
        thinking = turns["thinking_on"] > turns["thinking_off"]
    serving = Serving(about["template"], about["stop_token_ids"], about["stop_strings"], thinking)
    content = [
        [(part.store.about["content"], len(part.rows), part.weight) for part in split.parts] for split in (train, held)
    ]
    return Corpus(train, held, digest(content, data.shuffle, data.group_by_prompt), summary, serving)


def _check_rows(store: Store, source: Source, data: DataConfig) -> None:
    rows, bad = store.counts["rows"], store.counts["bad_rows"]
    if not rows:
        raise UserError(f"{source.path} has no rows.")
    if bad == rows or (bad and not data.skip_bad_rows):
        shown = list(itertools.islice(store.bad_rows(), BAD_ROWS_SHOWN))
        shown += [f"and {bad - len(shown):,} more"] if bad > len(shown) else []
        advice = "" if bad == rows else "\nFix them, or leave them out with data.skip_bad_rows=true."
        listing = "".join(f"\n  {line}" for line in shown)
        raise UserError(f"{bad:,} of the {rows:,} rows in {source.path} cannot be used:{listing}{advice}")
    for field, name in source.columns.named.items():
        if field not in store.about["fields"]:
            raise UserError(
                f"data.columns.{field}={name} is used by no row of {source.path}. Check the name. "
                f"Columns not used: {', '.join(map(repr, store.about['unused_columns'])) or 'none'}. "
                f"To leave a column out, name it in data.columns.ignore, as in data.columns.ignore=[{field}]."
            )


def _check_ignored(stores: list[Store], data: DataConfig) -> None:
    """A mistyped name would leave its column in use."""
    fields = {field for store in stores for field in store.about["fields"]}
    for source in data.train_sources:
        for name in source.columns.ignore:
            if IGNORED + plain(name) not in fields and not name.startswith(("message.", "chat_template_kwargs.")):
                raise UserError(f"data.columns.ignore names {name!r}, and no row has such a column. Check the name.")


def _check_lengths(store: Store, source: Source, data: DataConfig) -> None:
    lost = np.sort(store.too_long, order="length")
    lost_targets = int(lost["targets"].sum())
    total = lost_targets + int(store.records["targets"].sum())
    allowed = data.max_dropped_fraction * total
    if lost_targets > allowed or not len(store):
        enough = lost["length"][np.argmax(lost_targets - np.cumsum(lost["targets"]) <= allowed)]
        raise UserError(
            f"data.max_length={data.max_length} drops {lost_targets / total:.1%} of the targets in "
            f"{source.path}. data.max_length={lost['length'][-1]} keeps them all"
            + (f", and data.max_length={enough} keeps enough" if enough < lost["length"][-1] else "")
            + (". To accept the loss, raise data.max_dropped_fraction." if len(store) else ".")
        )
