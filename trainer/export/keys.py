"""The names that PEFT and vLLM look for in an adapter.

A multimodal class and its text decoder name the same modules differently. Given the other's keys, vLLM and PEFT
both run the untuned base model, so each class that can load the base gets an adapter in its own layout.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from trainer.model.weights import BaseWeights
from trainer.resources.model_config import read_model_config

PREFIX = "base_model.model."
SUFFIXES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "token_rows": "token_adapter.trainable_tokens_delta"}
TEXT_ONLY = "text_only"  # the subfolder of the second layout


class KeyLayout(NamedTuple):
    """What a Transformers class calls its input embeddings and its head."""

    embeddings: str
    head: str

    @classmethod
    def of(cls, model: Any) -> KeyLayout:
        names = {module: name for name, module in model.named_modules()}
        return cls(names[model.get_input_embeddings()], names[model.get_output_embeddings()])

    def rename(self, module: str, own: KeyLayout) -> str:
        """This class's name for a module of the text decoder, whose layout is `own`."""
        if module == own.head:
            return self.head
        return self.embeddings.rpartition(".")[0] + module.removeprefix(own.embeddings.rpartition(".")[0])


class Naming:
    """The layouts in which an adapter of this base is written. The first is the published one."""

    def __init__(self, base: BaseWeights) -> None:
        self.own, self.tied, self._wrapper = KeyLayout.of(base.lm), is_tied(base.lm), base.wrapper or ("", "")
        self.layouts = _class_layouts(base.folder) if base.wrapper else [self.own]

    def keys(self, name: str, layout: KeyLayout) -> list[str]:
        """The keys of a trainable weight. PEFT wants a tied matrix under both of its names."""
        module, _, leaf = name.rpartition(".")
        modules = [layout.rename(module, self.own)]
        if leaf.startswith("lora_") and layout != self.own:
            # As in the checkpoint, which vLLM follows. PEFT translates these keys, and no others.
            modules = [self._wrapper[0] + module.removeprefix(self._wrapper[1])]
        elif (module, leaf) == (self.own.embeddings, "weight") and self.tied:
            modules.append(layout.head)
        return [f"{PREFIX}{each}.{SUFFIXES.get(leaf, leaf)}" for each in modules]


def adapter_keys(base: BaseWeights, name: str) -> list[str]:
    """Every key under which an adapter may hold that weight, whether PEFT saved it or `export` did."""
    naming, (module, _, leaf) = naming_of(base), name.rpartition(".")
    saved_by_peft = f"{PREFIX}{naming.layouts[0].rename(module, naming.own)}.{SUFFIXES.get(leaf, leaf)}"
    return [*(key for layout in naming.layouts for key in naming.keys(name, layout)), saved_by_peft]


def export_root(folder: Path) -> Path:
    """The export that an adapter's folder belongs to."""
    return folder.parent if folder.name == TEXT_ONLY else folder


def is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


naming_of = functools.lru_cache(1)(Naming)


def _class_layouts(folder: Path) -> list[KeyLayout]:
    """Of the multimodal class, and of the one that AutoModelForCausalLM picks if that differs."""
    config = read_model_config(folder)
    autos = [
        each for each in (AutoModelForImageTextToText, AutoModelForCausalLM) if type(config) in each._model_mapping
    ]
    with torch.device("meta"):
        return list(dict.fromkeys(KeyLayout.of(auto.from_config(config)) for auto in autos))
