"""Tokenizes a source into a store. Imported only when the cache lacks one, as it needs Transformers."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainer.config.data import Source
from trainer.data.read.columns import RowLayouts
from trainer.data.read.files import file_format, read_rows
from trainer.data.render import Renderer, RenderOptions
from trainer.data.rows_to_tokens import Chunk, Encoder
from trainer.data.store import Block, write_store
from trainer.data.tokenizer import load_tokenizer, model_facts
from trainer.data.workers import map_on_cores
from trainer.resources.model_config import read_model_config

CHUNK_ROWS = 500
CHUNK_CHARACTERS = 1 << 19


class Builder:
    def __init__(
        self,
        model: Path,
        options: dict[str, Any],
        pairs: bool,
        max_length: int,
        add_tokens: list[str],
        overrides: dict[str, Any] | None = None,
    ) -> None:
        self.facts = model_facts(model, overrides)
        if options["legacy_reading"]:  # rotary scaling did not stretch the length that text is split at
            config = read_model_config(model, overrides).get_text_config()
            self.facts = self.facts._replace(context=getattr(config, "max_position_embeddings", None))
        tokenizer = load_tokenizer(model, add_tokens)
        self.special_ids = sorted(tokenizer.get_added_vocab().values())
        self.renderer = Renderer(tokenizer, RenderOptions(**options), self.facts.eos_ids)
        self.pairs, self.max_length = pairs, max_length

    def build(self, source: Source, files: list[Path], folder: Path) -> None:
        renderer, layouts = self.renderer, RowLayouts(source.columns)
        encoder = Encoder(renderer, layouts, self.pairs, self.max_length, self.facts)
        about = {
            "template": renderer.template,
            "stop_token_ids": renderer.stop_token_ids,
            "stop_strings": renderer.stop_strings,
            "default_thinking": renderer.default_thinking,
            "special_ids": self.special_ids,
            "context": self.facts.context,
        }
        write_store(folder, _progress(map_on_cores(encoder, _chunks(files, layouts, source.limit))), about)


def _chunks(files: list[Path], layouts: RowLayouts, limit: int | None) -> Iterator[Chunk]:
    for number, file in enumerate(files):
        table = file_format(file) in (".csv", ".tsv")
        chunk, size = Chunk(number, table, []), 0
        for line, raw in itertools.islice(read_rows(file, layouts.is_header), limit):
            chunk.rows.append((line, raw))
            size += len(str(raw))
            limit = limit and limit - 1
            if len(chunk.rows) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
                yield chunk
                chunk, size = Chunk(number, table, []), 0
        if chunk.rows:
            yield chunk


def _progress(blocks: Iterator[Block]) -> Iterator[Block]:
    with tqdm(desc="Tokenizing", unit=" rows", delay=2, leave=False, disable=None) as bar:
        for block in blocks:
            bar.update(block.counts["rows"])
            yield block
