"""A model's text decoder with no weights: parameters on the meta device, buffers computed as usual."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from trainer.errors import UserError
from trainer.model.families import ATTENTION, why_unpacked


def read_text_config(folder: Path) -> Any:
    """The decoder's config, taken out of a multimodal wrapper if it is in one."""
    try:
        published = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the model's config in {folder}: {str(error).splitlines()[0]}") from None
    config = published.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "use_bidirectional_attention", False):
        raise UserError(f"The model in {folder} (type '{published.model_type}') is not a causal language model.")
    if getattr(published, "quantization_config", None):
        raise UserError(
            f"The model in {folder} is quantized. Use its 16-bit original, with adapter=qlora to save memory."
        )
    config.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (published, config))
    return config


def build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    attention = None if why_unpacked(config) else ATTENTION
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
