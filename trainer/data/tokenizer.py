"""What the data layer reads from a model's folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError


class ModelFacts(NamedTuple):
    vocab_size: int
    eos_ids: list[int]
    context: int | None  # the length that it was made for


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Given only a config, Transformers makes up a tokenizer with no vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab.*", "tekken.json")):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer files there.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None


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
