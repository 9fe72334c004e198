"""Reward one answer and punish another, with your own loop.

python examples/own_loop.py model.path=HuggingFaceTB/SmolLM2-135M-Instruct
torchrun --nproc-per-node 2 examples/own_loop.py model.path=HuggingFaceTB/SmolLM2-135M-Instruct parallel=fsdp
"""

import sys
from dataclasses import replace

from transformers import AutoTokenizer

from trainer.api import Datum, Learner, load_config

config = load_config(sys.argv[1:])
learner = Learner(config)
tokenizer = AutoTokenizer.from_pretrained(config.model_path)
prompt = tokenizer.encode("Q: What is an espalier?\nA:")


def rollout(text: str, advantage: float) -> Datum:
    tokens = prompt + tokenizer.encode(text, add_special_tokens=False)
    weights = [float(i >= len(prompt)) for i in range(1, len(tokens))]
    return Datum(tokens[:-1], tokens[1:], weights, advantages=[advantage] * len(weights))


data = [rollout(" A tree trained flat.", 1.0), rollout(" A kind of sword.", -1.0)]  # the prompt is computed once
sampled = learner.forward(data).logprobs
data = [replace(datum, logprobs=logprobs) for datum, logprobs in zip(data, sampled, strict=True)]

for step in range(1, 4):
    output = learner.forward_backward(data, "ppo")
    learner.optim_step(lr=1e-4)
    if learner.world.rank == 0:
        good, bad = (float(logprobs.sum()) for logprobs in output.logprobs)
        print(f"step {step}: loss {output.metrics['loss:sum']:.3f}, rewarded {good:.3f}, punished {bad:.3f}")
