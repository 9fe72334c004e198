"""Tiny random models and tokenizers, built with no network."""

from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 272
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": None,
}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# name -> (model type, what differs from SHAPE)
PACKED = {
    "llama": ("llama", {}),
    "llama_tied": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **WINDOWED}),
    "qwen3": ("qwen3", {}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0, **WINDOWED}),
}
UNPACKED = {
    "gpt2": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "mamba": ("mamba", {"state_size": 4, "time_step_rank": 4}),
    "llama_dynamic": (
        "llama",
        {
            "max_position_embeddings": 16,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
}


def template(name):
    """A real chat template from the trl package."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer(template_name="qwen3_5_think"):
    """One token for each byte, then ChatML's special tokens from id 256."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    core.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template(template_name),
    )


def config(name, **changes):
    model_type, shape = (PACKED | UNPACKED)[name]
    return transformers.AutoConfig.for_model(model_type, **(SHAPE | shape | changes))


def save(model, folder, dtype=torch.float32):
    """Write a model and a tokenizer. Norms and biases are moved off their constant starting values."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size="60KB")
    tokenizer().save_pretrained(folder)
    return Path(folder)


def save_model(name, folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    return save(transformers.AutoModelForCausalLM.from_config(config(name, **changes)), folder, dtype)
