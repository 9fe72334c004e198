"""Published dimensions of large models' text decoders, and random weights for them. Nothing is downloaded."""

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig


def _dense(
    model_type: str, vocab: int, width: int, mlp: int, layers: int, heads: int, key_heads: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 131072,
    }


def _hybrid(key_heads: int, value_heads: int) -> dict[str, Any]:
    """Three Gated DeltaNet layers to each attention layer, which is the config's default."""
    return {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


SHAPES = {
    "qwen2.5-3b": _dense("qwen2", 151936, 2048, 11008, 36, 16, 2) | {"tie_word_embeddings": True},
    "llama-3-8b": _dense("llama", 128256, 4096, 14336, 32, 32, 8),
    "qwen3.5-9b": _dense("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4) | _hybrid(16, 32),
    "qwen3.5-27b": _dense("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4) | _hybrid(16, 48),
    "llama-3.3-70b": _dense("llama", 128256, 8192, 28672, 80, 64, 8),
}


def shape_config(name: str, **changes: Any) -> Any:
    return AutoConfig.for_model(**(SHAPES[name] | changes))


def save_shape(name: str, folder: Path, **changes: Any) -> Path:
    """A model folder with only a config.json."""
    shape_config(name, **changes).save_pretrained(folder)
    return folder


class RandomWeights:
    """Drawn on the device, for timing only: the values depend on how a parameter is cut."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        self.generator.manual_seed(zlib.crc32(name.encode()) + start)
        values = 0.02 * torch.randn(stop - start, generator=self.generator, device=self.generator.device)
        return values + 1 if "norm" in name else values
