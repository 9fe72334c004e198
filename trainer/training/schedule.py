"""Learning-rate schedules, in Transformers' convention: with a warm-up, the first step's rate is 0."""

import math

from trainer.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, total: int) -> float:
    """The rate that `step` uses, counted from 1."""
    done = step - 1
    if done < optim.warmup_steps:
        return optim.lr * done / optim.warmup_steps
    if optim.schedule == "constant":
        return optim.lr
    decay_from = optim.warmup_steps
    if optim.schedule == "wsd":
        decay_from = max(decay_from, total - math.ceil(optim.decay_fraction * total))
    progress = max(done - decay_from, 0) / max(total - decay_from, 1)
    return optim.lr * ((1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress)
