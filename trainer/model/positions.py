"""Models whose treatment of positions depends on a sample's length."""

from typing import Any

from torch import nn

from trainer.model_config import has_dynamic_rope, rope_tables

MOST_RESERVED = 2  # rows of a position table that come before position 0, as in OPT and RoBERTa


def position_limit(lm: Any) -> int | None:
    """The longest input of a model that looks positions up in a table. Others run at any length."""
    config = lm.config
    if config.model_type == "mpt":  # its table of ALiBi biases is made in each forward pass
        return int(config.max_seq_len)
    length = getattr(config, "max_position_embeddings", None)
    if not length or rope_tables(config):
        return None
    for module in lm.modules():
        if hasattr(module, "make_weights"):  # XGLM's table grows as needed
            continue
        learned = isinstance(module, nn.Embedding) and module is not lm.get_input_embeddings()
        for table in [module.weight] if learned else module.buffers(recurse=False):
            if table.ndim == 2 and 0 <= len(table) - length <= MOST_RESERVED:
                padding = module.padding_idx if learned else None  # positions count on from there
                return int(length if padding is None else min(length, len(table) - padding - 1))
    return None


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
