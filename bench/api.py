"""Times each method of the learner API, on a small and a large call: python -m bench.api [OVERRIDE ...]"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench.comparison.workloads import SMOL
from trainer.api import Datum, Learner, load_config

CALLS = [(1, 64), (16, 256)]  # sequences, and tokens in each


@contextmanager
def timed(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - began:.2f} s", flush=True)


def main() -> None:
    with timed("Learner"):
        learner = Learner(load_config([f"model.path={SMOL}", "data.max_length=256", *sys.argv[1:]]))
    for count, length in CALLS:
        rows = np.random.default_rng(0).integers(learner.vocabulary, size=(count, length + 1))
        data, size = [Datum(row[:-1], row[1:]) for row in rows], f"{count * length:,} tokens"
        with timed(f"forward, {size}"):
            learner.forward(data)
        with timed(f"forward_backward, {size}"):
            learner.forward_backward(data)
        with timed("optim_step"):
            learner.optim_step()
    with tempfile.TemporaryDirectory() as folder:
        with timed("save_state"):
            learner.save_state(f"{folder}/state")
        with timed("load_state"):
            learner.load_state(f"{folder}/state")
        with timed("export"):
            learner.export(f"{folder}/export")


if __name__ == "__main__":
    main()
