"""Keeps dynamic rotary scaling from depending on the order of samples."""

from typing import Any

from trainer.resources.model_config import has_dynamic_rope


def forget_lengths(lm: Any) -> None:
    """Dynamic rotary scaling keeps the frequencies of the longest input so far. Have each input start afresh."""
    for module in lm.modules():
        if hasattr(module, "max_seq_len_cached") and has_dynamic_rope(lm.config):
            module.register_forward_pre_hook(_reset_rotary)


def _reset_rotary(module: Any, _: Any) -> None:
    """Transformers' own reset waits for an input that is shorter than the original context."""
    for name in [name for name, _ in module.named_buffers(recurse=False) if name.endswith("original_inv_freq")]:
        prefix = name.removesuffix("original_inv_freq")
        setattr(module, f"{prefix}inv_freq", getattr(module, name).clone())
        setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)
