"""What `trainer inspect` shows, as JSON-able values."""

import itertools
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data.corpus import Corpus
from trainer.data.sample import Record, Sample
from trainer.data.split import Split
from trainer.data.steps import Steps
from trainer.data.summary import leaked
from trainer.packing.forest import count_prefixes

BINS = 10
STEPS_MEASURED = 100
LEAKS_SHOWN = 10


def inspect_corpus(corpus: Corpus, config: Config, tokenizer: Any, shown: int) -> dict[str, Any]:
    split = corpus.train or corpus.eval
    stores = dict.fromkeys(part.store for part in corpus.train.parts + corpus.eval.parts)
    # The first records of every source, as each may have its own shape.
    firsts = itertools.accumulate((len(part.rows) for part in split.parts), initial=0)
    records = [r for start, end in itertools.pairwise(firsts) for r in split[start : min(start + shown, end)]]
    return corpus.summary | {
        "fingerprint": corpus.fingerprint,
        "skipped_rows": [row for store in stores for row in store.bad_rows()],
        "histogram": _histogram(split),
        "sharing": _sharing(Steps(corpus, config)) if corpus.train else None,
        "leaks": _leaks(corpus),
        "examples": [_example(record, tokenizer) for record in records],
    }


def distinct_tokens(samples: list[Sample]) -> int:
    """How many tokens are left when every shared prefix is counted once."""
    lengths, repeats = count_prefixes(sample.tokens for sample in samples)
    return int(lengths.sum() - repeats.sum())


def _sharing(steps: Steps) -> dict[str, int]:
    measured = min(steps.per_epoch, steps.total, STEPS_MEASURED)
    tokens = distinct = 0
    for step in range(1, measured + 1):
        samples = [sample for record in steps.records(step) for sample in record.samples]
        tokens += sum(len(sample.tokens) for sample in samples)
        distinct += distinct_tokens(samples)
    return {"steps": measured, "tokens": tokens, "distinct_tokens": distinct}


def _histogram(split: Split) -> list[dict[str, int]]:
    per_source = []
    for part in split.parts:
        taken = np.isin(np.arange(len(part.store)), part.rows)
        per_source.append(part.store.lengths[np.repeat(taken, part.store.records["samples"])])
    lengths = np.concatenate(per_source)
    low = int(lengths.min())
    width = (int(lengths.max()) - low) // BINS + 1
    return [
        {"from": low + number * width, "to": low + (number + 1) * width - 1, "samples": int(count)}
        for number, count in enumerate(np.bincount((lengths - low) // width))
    ]


def _leaks(corpus: Corpus) -> list[dict[str, str]]:
    trained, held = corpus.train.column("prompt"), corpus.eval.column("prompt")
    return [
        {
            "eval": corpus.eval[index].origin,
            "train": corpus.train[int((trained == held[index]).argmax())].origin,
        }
        for index in leaked(corpus.train, corpus.eval)[:LEAKS_SHOWN]
    ]


def _example(record: Record, tokenizer: Any) -> dict[str, Any]:
    samples = [_spans(sample, tokenizer) for sample in record.samples]
    return {"origin": record.origin, "source": record.source, "samples": samples}


def _spans(sample: Sample, tokenizer: Any) -> list[dict[str, Any]]:
    """The sample's runs of trained and untrained tokens."""
    cuts = np.flatnonzero(np.diff(sample.trained)) + 1
    return [
        {
            "trained": bool(trained[0]),
            "tokens": len(tokens),
            "text": tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False),
        }
        for tokens, trained in zip(np.split(sample.tokens, cuts), np.split(sample.trained, cuts), strict=True)
    ]
