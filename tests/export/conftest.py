import functools

import pytest
import torch

from tests import published, tiny
from tests.export import kit

BASES = {
    "published_qwen": published.save_qwen3_5,
    "published_qwen_tied": functools.partial(published.save_qwen3_5, tied=True),
    "published_qwen_bf16": functools.partial(published.save_qwen3_5, dtype=torch.bfloat16),
    "published_gemma": published.save_gemma3,
    "llama_fp16": functools.partial(tiny.save_model, "llama", dtype=torch.float16),
}


@pytest.fixture(scope="session")
def base(tiny_model, tmp_path_factory):
    """base(name) is the folder of a model from BASES or tests/tiny.py."""
    return functools.cache(
        lambda name: BASES[name](tmp_path_factory.mktemp(name)) if name in BASES else tiny_model(name)
    )


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    @functools.cache
    def train(name, *overrides):
        return kit.train(base(name), tmp_path_factory.mktemp("run") / "checkpoint-1", *overrides)

    return train
