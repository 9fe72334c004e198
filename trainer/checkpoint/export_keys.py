"""The names that PEFT and vLLM look for in an adapter."""

import functools
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from trainer.model.weights import BaseWeights

PREFIX = "base_model.model."
SUFFIXES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "token_rows": "token_adapter.trainable_tokens_delta"}


def adapter_key(base: BaseWeights, name: str) -> str:
    """PEFT's key for a trainable weight."""
    return adapter_keys(base, name)[0]


def adapter_keys(base: BaseWeights, name: str) -> list[str]:
    """Every key under which an adapter holds that weight."""
    module, _, leaf = name.rpartition(".")
    embeddings, head = embedding_modules(base.lm)
    if leaf.startswith("lora_"):
        # vLLM skips, without a word, keys that are not in the base's own layout. PEFT translates them.
        outer, inner = base.wrapper or ("", "")
        modules = [outer + module.removeprefix(inner) if module.startswith(inner) else module]
    else:
        # PEFT translates no other key, and it wants a tied matrix under both of its names.
        modules = loaded_names(base, module)
        if (module, leaf) == (embeddings, "weight") and is_tied(base.lm):
            modules += loaded_names(base, head)
    return [f"{PREFIX}{each}.{SUFFIXES.get(leaf, leaf)}" for each in modules]


def loaded_names(base: BaseWeights, module: str) -> list[str]:
    """What a module of the text decoder is called in each Transformers class that loads the base."""
    embeddings, head = embedding_modules(base.lm)
    decoder = embeddings.rpartition(".")[0]
    names = (
        their_head if module == head else their_embeddings.rpartition(".")[0] + module.removeprefix(decoder)
        for their_embeddings, their_head in (_layouts(str(base.folder)) if base.wrapper else [(embeddings, head)])
    )
    return list(dict.fromkeys(names))


def embedding_modules(model: Any) -> tuple[str, str]:
    """The names of the input embeddings and the output head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@functools.cache
def _layouts(folder: str) -> list[tuple[str, str]]:
    """`embedding_modules` of the multimodal class, and of the one that AutoModelForCausalLM picks."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    autos = [auto for auto in (AutoModelForImageTextToText, AutoModelForCausalLM) if type(config) in auto._model_mapping]
    with torch.device("meta"):
        return [embedding_modules(auto.from_config(config)) for auto in autos]
