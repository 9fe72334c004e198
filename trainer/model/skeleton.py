"""A model's text decoder with no weights: parameters on the meta device, buffers computed as usual."""

import threading
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from trainer.errors import UserError
from trainer.model.families import ATTENTION, why_unpacked
from trainer.resources.model_config import Values, has_dynamic_rope, read_model_config, rejected_as


def read_text_config(folder: Path, overrides: Values | None = None) -> Any:
    """The decoder's config, taken out of a multimodal wrapper if it is in one."""
    published = read_model_config(folder, overrides)
    config = published.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "use_bidirectional_attention", False):
        raise UserError(f"The model in {folder} (type '{published.model_type}') is not a causal language model.")
    if any(getattr(each, "quantization_config", None) for each in (published, config)):
        raise UserError(
            f"The model in {folder} is quantized. Use its 16-bit original, with adapter=qlora to save memory."
        )
    heads, key_heads = (getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(key_heads, int) and key_heads and heads % key_heads:
        raise UserError(
            f"The model's {heads} attention heads cannot share {key_heads} key-value heads. "
            f"Correct {folder / 'config.json'}, or model.overrides."
        )
    for key, value in vars(config).items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, int | float) and not 0 <= value <= 1:
            raise UserError(f"{key}={value} is no probability. Correct {folder / 'config.json'}, or model.overrides.")
    config.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (published, config))
    return config


def build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    builder = threading.get_ident()  # PyTorch calls the hook for every thread's modules

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        left_alone = parameter.is_meta or threading.get_ident() != builder
        return None if left_alone else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with (
        rejected_as("Transformers cannot build this model. Correct its config.json, or model.overrides"),
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng([]),  # some layers draw initial values before they become parameters
    ):
        attention = None if why_unpacked(config) else ATTENTION
        lm = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    for module in lm.modules():
        if hasattr(module, "max_seq_len_cached") and has_dynamic_rope(lm.config):
            module.register_forward_pre_hook(_reset_rotary)
    return lm


def _reset_rotary(module: Any, _: Any) -> None:
    """Dynamic rotary scaling keeps the frequencies of the longest input so far. Have each input start afresh."""
    for name in [name for name, _ in module.named_buffers(recurse=False) if name.endswith("original_inv_freq")]:
        prefix = name.removesuffix("original_inv_freq")
        setattr(module, f"{prefix}inv_freq", getattr(module, name).clone())
        setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
