"""Times the packing of a step of about a million tokens for 64 ranks, and measures its balance.

python -m bench.packing
"""

import itertools
import statistics
import time

import numpy as np

from trainer.learner.batch import Batch, Datum
from trainer.packing import Cost, Packer

RANKS, TOKENS, BUDGET, VOCABULARY = 64, 1_000_000, 8192, 100_000
COST = Cost(token=28e9, pair=1.6e6, target=2.1e9)  # Llama-3-8B with LoRA
# name -> (shared prompt's length, answers to a prompt, range of an answer's length)
WORKLOADS = {
    "short, unshared": (0, 1, (60, 400)),
    "long, unshared": (0, 1, (100, 4096)),
    "rollouts": (1500, 8, (200, 2000)),
    "long prompts": (4000, 8, (100, 1000)),
    "short rollouts": (100, 5, (50, 200)),
}


def step(prompt: int, answers: int, lengths: tuple[int, int]) -> list[Datum]:
    rng, data, total = np.random.default_rng(0), [], 0
    while total < TOKENS:
        stem = rng.integers(VOCABULARY, size=prompt)
        for _ in range(answers):
            tokens = np.concatenate([stem, rng.integers(VOCABULARY, size=rng.integers(*lengths))], dtype=np.int32)
            data.append(Datum(tokens[:-1], tokens[1:], np.arange(1, len(tokens)) >= prompt))
            total += len(tokens)
    return data


def main() -> None:
    for (name, shape), engine in itertools.product(WORKLOADS.items(), ["ddp", "fsdp"]):
        packer = Packer("tree", BUDGET, COST, synchronous=engine == "fsdp")
        data, seconds, ranks = step(*shape), [], []
        for rank in range(RANKS):
            began = time.perf_counter()
            batch = Batch(data, packer, VOCABULARY, rank, RANKS)
            seconds.append(time.perf_counter() - began)
            ranks.append(sum(COST.of(micro.forest) for micro in batch.micro_batches if len(micro.index)))
        excess = max(ranks) / statistics.mean(ranks) - 1
        print(f"{name:<16}{engine:<5}{len(data):>5} samples  {statistics.median(seconds):.3f} s  slowest +{excess:.1%}")


if __name__ == "__main__":
    main()
