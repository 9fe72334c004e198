"""Tiny random multimodal checkpoints, laid out as their makers publish them."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny

INDEX = "model.safetensors.index.json"


def tensors(folder):
    """Every tensor of a folder's safetensors files, by key."""
    return {key: x for path in sorted(Path(folder).glob("*.safetensors")) for key, x in load_file(path).items()}


def save_qwen3_5(folder, dtype=torch.float32, tied=False):
    """`model.language_model.*`, `model.visual.*` and `mtp.*`. `A_log` stays in fp32, whatever `dtype` is."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=tiny.config("qwen3_5", tie_word_embeddings=tied).to_dict(),
        vision_config=vision | {"patch_size": 2, "num_position_embeddings": 16},
        tie_word_embeddings=tied,
    )
    weights = _random_weights(config, folder, dtype)
    layer = "model.language_model.layers.1."
    weights |= {key: x.float() for key, x in weights.items() if key.endswith("A_log")}
    weights |= {key.replace(layer, "mtp.layers.0."): -x for key, x in weights.items() if key.startswith(layer)}
    weights["mtp.fc.weight"] = torch.randn(32, 64).to(dtype)
    return _write(weights, Path(folder), "model.safetensors-{:05d}-of-00002.safetensors")


def save_gemma3(folder, dtype=torch.float32):
    """`language_model.model.*`, `vision_tower.*` and `multi_modal_projector.*`, with tied embeddings."""
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3", final_logit_softcapping=None).to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 2, "vision_use_head": False},
        mm_tokens_per_image=4,
    )
    weights = _random_weights(config, folder, dtype)
    return _write(weights, Path(folder), "model-{:05d}-of-00002.safetensors")


def _random_weights(config, folder, dtype):
    """Leaves the config and the tokenizer in the folder, and no weights."""
    torch.manual_seed(0)
    tiny.save(transformers.AutoModelForImageTextToText.from_config(config), folder, dtype)
    weights = {key: x.clone() for key, x in tensors(folder).items()}
    for path in Path(folder).glob("*.safetensors"):
        path.unlink()
    return weights


def _write(weights, folder, pattern):
    """Two shards that take turns, as published ones do not follow the layers' order either."""
    files = {key: pattern.format(1 + number % 2) for number, key in enumerate(sorted(weights))}
    for name in set(files.values()):
        save_file({key: x for key, x in weights.items() if files[key] == name}, folder / name, {"format": "pt"})
    size = sum(x.nbytes for x in weights.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}))
    return folder
