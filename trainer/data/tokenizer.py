"""What the data layer reads from a model's folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError


class ModelFacts(NamedTuple):
    vocab_size: int
    eos_ids: list[int]
    context: int | None  # the length that it was made for


def load_tokenizer(folder: Path, add_tokens: Sequence[str] = ()) -> Any:
    from transformers import AddedToken, AutoTokenizer

    # Given only a config, Transformers makes up a tokenizer with no vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab.*", "tekken.json")):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer files there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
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


def model_facts(folder: Path) -> ModelFacts:
    from transformers import AutoConfig

    generation = folder / "generation_config.json"
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        eos = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the config in {folder}: {' '.join(str(error).split())}") from None
    eos = getattr(config, "eos_token_id", None) if eos is None else eos
    eos_ids = [eos] if isinstance(eos, int) else list(eos or [])
    return ModelFacts(config.vocab_size, eos_ids, getattr(config, "max_position_embeddings", None))
