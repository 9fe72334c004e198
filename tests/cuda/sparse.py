"""A checkpoint of Qwen3.5-9B's real size and layout that takes no disk space, and chats to train it on."""

import json
import math

import torch
import transformers

from bench.shapes import shape_config
from tests import tiny
from tests.nullgpu.install import ROOT

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a real vocabulary, with the ChatML tokens that Qwen uses
SPECIAL_TOKENS = (1, 2, 49152, 49153)  # the start and end of a turn, and the think tags
PUBLISHED_IN_FP32 = ("A_log", "linear_attn.norm.weight")


def save_tokenizer(folder):
    """Raises OSError if the tokenizer cannot be downloaded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = tiny.template("qwen3_5_think")
    tokenizer.save_pretrained(folder)


def save_qwen3_5_9b(folder):
    text = shape_config("qwen3.5-9b")
    config = transformers.Qwen3_5Config(text_config=text.to_dict())
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    _write_zeros(folder / "model.safetensors", {key: x.shape for key, x in model.state_dict().items()})


def _write_zeros(path, shapes):
    """A safetensors header, and then a hole in the file. Only the special tokens' embeddings look trained."""
    entries, end = {}, 0
    for key, shape in shapes.items():
        dtype, width = ("F32", 4) if key.endswith(PUBLISHED_IN_FP32) else ("BF16", 2)
        start, end = end, end + width * math.prod(shape)
        entries[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
        embeddings = next(entry for key, entry in entries.items() if key.endswith("embed_tokens.weight"))
        row = b"\x80\x3c" * embeddings["shape"][1]  # 1/64 in bf16
        for token in SPECIAL_TOKENS:
            file.seek(8 + len(header) + embeddings["data_offsets"][0] + token * len(row))
            file.write(row)


def write_chats(path, count):
    """English prose, from the licence, as reasoning traces. Their lengths spread like those of the real data set."""
    words = (ROOT / "LICENSE").read_text().split() * 3
    lengths = torch.empty(count).log_normal_(6.6, 0.5, generator=torch.Generator().manual_seed(0)).clamp(max=3000)
    with path.open("w") as file:
        for number, length in enumerate(lengths.int().tolist()):
            text = words[3 * number :][:length]
            question, reasoning, answer = (" ".join(part) for part in (text[:20], text[20:-40], text[-40:]))
            reply = {"role": "assistant", "reasoning_content": reasoning, "content": answer}
            print(json.dumps({"messages": [{"role": "user", "content": question}, reply]}), file=file)
