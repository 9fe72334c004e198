"""What the data layer reads from a model's folder."""

import json
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError
from trainer.resources.model_config import (
    Values,
    context_length,
    position_limit,
    read_model_config,
    rejected_as,
    rope_tables,
)


class ModelFacts(NamedTuple):
    vocab_size: int
    eos_ids: list[int]
    context: int | None  # the length that it was made for
    position_limit: int | None = None  # the length beyond which it cannot run at all


def load_tokenizer(folder: Path, add_tokens: Sequence[str] = ()) -> Any:
    from transformers import AddedToken, AutoTokenizer

    # Given only a config, Transformers makes up a tokenizer with no vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab.*", "tekken.json")):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer files there.")
    with rejected_as(f"Cannot load the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in add_tokens if token not in known])
    if add_tokens and max(tokenizer.convert_tokens_to_ids(list(add_tokens))) >= (
        rows := model_facts(folder).vocab_size
    ):
        raise UserError(
            f"data.add_tokens needs {len(tokenizer):,} rows, and the embeddings in {folder} have {rows:,}. Name tokens "
            "that the tokenizer has in reserve instead, or enlarge the model with resize_token_embeddings and save it."
        )
    return tokenizer


def model_facts(folder: Path, overrides: Values | None = None) -> ModelFacts:
    config, generation = read_model_config(folder, overrides).get_text_config(), folder / "generation_config.json"
    with rejected_as(f"Cannot read the stop tokens. Correct {generation}"):
        eos = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        eos = getattr(config, "eos_token_id", None) if eos is None or "eos_token_id" in (overrides or ()) else eos
        eos_ids = [operator.index(each) for each in ([eos] if isinstance(eos, int) else eos or [])]
    with rejected_as(f"{folder} holds no usable language model. Correct its config.json, or model.overrides"):
        limit = None if rope_tables(config) else _position_limit(config)
        return ModelFacts(config.vocab_size, eos_ids, limit or context_length(config), limit)


def _position_limit(config: Any) -> int | None:
    """Only the model's code says whether it has a table of positions, so this imports it."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return position_limit(AutoModelForCausalLM.from_config(config))
