"""The names that PEFT and vLLM look for in an adapter."""

from trainer.model.weights import BaseWeights

PREFIX = "base_model.model."
SUFFIXES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "token_rows": "token_adapter.trainable_tokens_delta"}


def published_module(base: BaseWeights, module: str) -> str:
    """A module of the text decoder, by its name in the base checkpoint."""
    outer, inner = base.wrapper or ("", "")
    return outer + module.removeprefix(inner) if module.startswith(inner) else module


def adapter_key(base: BaseWeights, name: str) -> str:
    """PEFT's key for a trainable weight. vLLM skips, without a word, keys that are not in the base's own layout."""
    module, _, leaf = name.rpartition(".")
    return f"{PREFIX}{published_module(base, module)}.{SUFFIXES.get(leaf, leaf)}"
