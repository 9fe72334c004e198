"""Times LoRA steps of a large model with random weights: nothing shared, and every token a target.

pip install ".[flash,bench]"
python -m bench.throughput                                    # the suite on one GPU, a process for each row
python -m bench.throughput --shape llama-3-8b precision=fp8   # one row; any overrides may follow
python -m bench.throughput --shape llama-3-8b --peer liger    # TRL with Liger's kernels; --peer trl is without
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from bench.shapes import SHAPES, RandomWeights, shape_config
from trainer.config import Config, load_config
from trainer.distributed.job import Job
from trainer.learner.batch import Datum
from trainer.learner.learner import Learner
from trainer.model.build import adapt, compute_dtype
from trainer.model.skeleton import build_skeleton
from trainer.planner import Workload
from trainer.resources.environment import configure

WARM_UP = 2
PEERS = ("trl", "liger")
SUITE = [
    ["--shape", "llama-3-8b"],
    ["--shape", "llama-3-8b", "precision=fp8"],
    ["--shape", "qwen3.5-9b"],
    *(["--shape", shape, "--peer", peer] for shape in ("llama-3-8b", "qwen3.5-9b") for peer in PEERS),
]


def espalier(shape: Any, steps: np.ndarray, config: Config) -> tuple[list[float], str]:
    """steps: [steps, samples, tokens + 1]. Returns when each step ended, and the settings."""
    world = Job(config.parallel.timeout_minutes).connect()
    model = adapt(build_skeleton(shape, compute_dtype(config)), config), RandomWeights(world.device)
    learner = Learner(config, world, Workload(steps.shape[2] - 1, steps[0].size), model)
    ends = []
    for step in steps:
        learner.forward_backward([Datum(row[:-1], row[1:]) for row in step], scale=1 / step.size)
        if not learner.optim_step()["update_successful:mean"]:
            raise SystemExit("The gradient is not finite, so this timing would mean nothing.")
        world.synchronize()
        ends.append(time.perf_counter())
    return ends, " ".join(learner.describe())


def trl_peer(shape: Any, steps: np.ndarray, micro_batch: int, liger: bool) -> tuple[list[float], str]:
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    cuda, ends = torch.cuda.is_available(), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if cuda:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    with torch.device("cuda" if cuda else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    with tempfile.TemporaryDirectory() as folder:
        trl.SFTTrainer(
            model,
            trl.SFTConfig(
                folder,
                per_device_train_batch_size=micro_batch,
                gradient_accumulation_steps=steps.shape[1] // micro_batch,
                max_steps=len(steps),
                max_length=None,
                gradient_checkpointing=False,
                use_liger_kernel=liger,
                use_cpu=not cuda,
                report_to="none",
                save_strategy="no",
                disable_tqdm=True,
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": np.concatenate(steps)[:, :-1].tolist()}),
            processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="end"),
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        ).train()
    return ends, f"TRL {trl.__version__}, {'with' if liger else 'without'} Liger, micro-batches of {micro_batch}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--peer", choices=PEERS, help="in place of Espalier")
    parser.add_argument("--trl-micro-batch", type=int, default=1)
    parser.add_argument("--layers", type=int, help="fewer than the real model's")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--samples", type=int, default=4, help="in a step")
    parser.add_argument("--steps", type=int, default=5, help=f"timed, after {WARM_UP} that are not")
    arguments = parser.parse_intermixed_args()
    if arguments.shape is None:
        # One GPU, because TRL refuses to see several from one process.
        env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        command = [sys.executable, "-m", "bench.throughput", *sys.argv[1:]]
        rows = [subprocess.run([*command, *row], env=env) for row in SUITE]
        sys.exit(max(row.returncode != 0 for row in rows))

    config = load_config(["model.path=random", *arguments.overrides])
    configure(config)  # the peers get the same allocator settings and caches
    shape = shape_config(arguments.shape, **({"num_hidden_layers": arguments.layers} if arguments.layers else {}))
    size = WARM_UP + arguments.steps, arguments.samples, arguments.tokens + 1
    steps = np.random.default_rng(0).integers(1, shape.vocab_size, size)
    steps[:, :, 0] = np.arange(1, arguments.samples + 1)  # no common prefix, even by chance
    if arguments.peer:
        ends, settings = trl_peer(shape, steps, arguments.trl_micro_batch, arguments.peer == "liger")
    else:
        ends, settings = espalier(shape, steps, config)
    seconds = statistics.median(b - a for a, b in pairwise(ends[WARM_UP - 1 :]))
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    where = "CPU"
    if torch.cuda.is_available():
        where = f"{torch.cuda.get_device_name()}, peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    speed = arguments.samples * arguments.tokens / seconds / ranks
    print(f"{arguments.shape}: {speed:,.0f} tokens/s per device ({where}). {settings}")


if __name__ == "__main__":
    main()
