"""Which models can be packed. A family is listed once tests/model/test_gradients.py proves it exact."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.kernels.attention import attention
from trainer.model.families.qwen3_5 import swap_delta_nets
from trainer.resources.model_config import has_dynamic_rope

ATTENTION = "espalier_forest"

# model type -> what replaces its mixers other than attention
FAMILIES: dict[str, Callable[[nn.Module], None] | None] = {
    "llama": None,
    "mistral": None,
    "qwen2": None,
    "qwen3": None,
    "qwen3_5_text": swap_delta_nets,
    "gemma3_text": None,
}
# In all of these, the projections of these names take their parent's input as it is.
READS_INPUT = "q_proj k_proj v_proj gate_proj up_proj in_proj_qkv in_proj_z in_proj_b in_proj_a".split()  # noqa: SIM905


def why_unpacked(config: Any) -> str | None:
    """Why this model must run one sample at a time through its own forward, if it must."""
    if config.model_type not in FAMILIES:
        return f"packing is not proven exact for model type '{config.model_type}'"
    if has_dynamic_rope(config):
        return "its rotary scaling depends on the sample's length"
    if config.attention_dropout:
        return "it has attention dropout"
    if config.model_type == "qwen3_5_text" and config.hidden_act != "silu":
        return "its convolution's activation is not SiLU"
    return None


def _forest_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    forest: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, nodes, dim]. Returns [1, nodes, heads, dim]."""
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attention(q, k, v, forest, scaling, sliding_window)[None], None


AttentionInterface.register(ATTENTION, _forest_attention)
