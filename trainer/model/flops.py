"""What a model's arithmetic costs, read off its skeleton."""

from torch import nn

from trainer.model.projection import Projection
from trainer.model.scorer import Scorer
from trainer.packing import Cost


def _flops(module: nn.Module) -> int:
    """For a token, in the module's own matrices."""
    packed = isinstance(module, Projection) and module.form == "nf4"  # two weights a byte
    return sum(
        matrix.numel() * (2 if packed and matrix is module.weight else 1) * (6 if matrix.requires_grad else 4)
        for matrix in module.parameters(recurse=False)
        if matrix.ndim == 2
    )


def training_flops(scorer: Scorer) -> Cost:
    """FLOPs of the forward and backward passes, recomputation aside. Call it before the model is sharded."""
    config = scorer.lm.config
    token = sum(_flops(module) for block in scorer.runner.blocks for module in block.modules())
    target = _flops(scorer.lm.get_output_embeddings())
    if not scorer.mixers:
        return Cost(max(token, 1), 0, target)

    attention, delta = scorer.mixers
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    pair = 12 * attention.heads * attention.dim
    token += kinds.count("sliding_attention") * pair * (window or 0) // 2
    if delta:
        token += kinds.count("linear_attention") * 24 * delta.heads * delta.key_dim * delta.dim
    return Cost(token, kinds.count("full_attention") * pair, target)
